"""An MCP server's tools in real agents, on scripted models."""

import pytest

import trueact
from tests.frameworks.contract import Use
from tests.frameworks.mcp.test_client import outcomes
from trueact import Policy

pytest_plugins = ["tests.support.telemetry"]


@pytest.fixture(params=["", "shop"], ids=["plain", "prefixed"])
def ask(request, http, telemetry):
    from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

    from tests.frameworks.adk.adapter import RealAgent

    def ask(tool, order, times=1):
        address = StreamableHTTPConnectionParams(url=http.url, timeout=60)
        tools = McpToolset(connection_params=address, tool_name_prefix=request.param or None)
        use = Use(f"{request.param}_{tool}".lstrip("_"), {"order": order})
        return RealAgent([tools]).ask("Charge it.", [*[[use]] * times, "Done."]).results

    return ask


def test_adk_resends_a_keyed_call_under_one_span(ask, http, telemetry):
    trueact.instrument(policies={"*safe_charge": Policy(kind="keyed")})
    order = http.order("fault")
    (result,) = ask("safe_charge", order)
    assert not result.is_error
    assert "receipt-1" in result.text
    key = telemetry.span().attributes["trueact.key"]
    assert http.keys(order) == [key, key]
    assert (len(http.charges(order)), outcomes(telemetry)) == (1, ["success"])


@pytest.mark.parametrize(("tool", "fault"), [("charge", "fault"), ("safe_time_out", "plain")])
def test_adk_is_told_of_a_doubt_and_cannot_repeat_the_call(ask, http, telemetry, tool, fault):
    trueact.instrument(policies={f"*{tool}": Policy()})
    order = http.order(fault)
    results = ask(tool, order, times=2)
    assert all(each.is_error and "may or may not" in each.text for each in results)
    assert (len(http.requests(order)), outcomes(telemetry)) == (1, ["reported", "reported"])
