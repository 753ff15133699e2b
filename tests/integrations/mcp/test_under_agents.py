"""An MCP server's tools in real agents, on scripted models."""

import asyncio
from functools import partial

import pytest

import trueact
from tests.integrations.contract import ToolResult, Use
from tests.integrations.mcp.test_client import outcomes
from trueact import Policy

pytest_plugins = ["tests.support.telemetry"]


def ask_adk(url, tool, order, times, prefix=None):
    from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

    from tests.integrations.adk.adapter import RealAgent

    address = StreamableHTTPConnectionParams(url=url, timeout=60)
    tools = McpToolset(connection_params=address, tool_name_prefix=prefix)
    use = Use(f"{prefix}_{tool}" if prefix else tool, {"order": order})
    return RealAgent([tools]).ask("Charge it.", [*[[use]] * times, "Done."]).results


def ask_openai_agents(url, tool, order, times):
    from tests.integrations.openai_agents.adapter import scripted, sdk

    agents = sdk()

    async def main():
        from agents.mcp import MCPServerStreamableHttp

        model = scripted(*[[Use(tool, {"order": order})]] * times, "Done.")
        async with MCPServerStreamableHttp(
            {"url": url, "timeout": 60}, client_session_timeout_seconds=60
        ) as server:
            agent = agents.Agent("clerk", model=model, mcp_servers=[server])
            return (await agents.Runner.run(agent, "Charge it.")).new_items

    outputs = [
        str(item.output) for item in asyncio.run(main()) if item.type == "tool_call_output_item"
    ]
    return [ToolResult(tool, text, "Do not say that it worked" in text) for text in outputs]


@pytest.fixture(
    params=[ask_adk, partial(ask_adk, prefix="shop"), ask_openai_agents],
    ids=["adk", "adk_prefixed", "openai_agents"],
)
def ask(request, http):
    return partial(request.param, http.url)


def test_an_agent_resends_a_keyed_call_under_one_span(ask, http, telemetry):
    trueact.instrument(policies={"*safe_charge": Policy(kind="keyed")})
    order = http.order("fault")
    (result,) = ask("safe_charge", order, times=1)
    assert not result.is_error
    assert "receipt-1" in result.text
    key = telemetry.span().attributes["trueact.key"]
    assert http.keys(order) == [key, key]
    assert (len(http.charges(order)), outcomes(telemetry)) == (1, ["success"])


@pytest.mark.parametrize(("tool", "fault"), [("charge", "fault"), ("safe_time_out", "plain")])
def test_an_agent_is_told_of_a_doubt_and_cannot_repeat_the_call(ask, http, telemetry, tool, fault):
    trueact.instrument(policies={f"*{tool}": Policy()})
    order = http.order(fault)
    results = ask(tool, order, times=2)
    assert [each.is_error and "may or may not" in each.text for each in results] == [True, True]
    assert (len(http.requests(order)), outcomes(telemetry)) == (1, ["reported", "reported"])
