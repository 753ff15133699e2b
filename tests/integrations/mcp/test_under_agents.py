"""An MCP server's tools in real agents, on scripted models."""

import asyncio
from functools import partial

import pytest

import trueact
from tests.integrations.contract import ToolResult, Use
from tests.integrations.mcp.test_client import outcomes
from trueact import Policy

pytest_plugins = ["tests.support.telemetry"]


def ask_adk(url, tools, order, prefix=None):
    from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

    from tests.integrations.adk.adapter import RealAgent

    address = StreamableHTTPConnectionParams(url=url, timeout=60)
    toolset = McpToolset(connection_params=address, tool_name_prefix=prefix)
    uses = [[Use(f"{prefix}_{tool}" if prefix else tool, {"order": order})] for tool in tools]
    return RealAgent([toolset]).ask("Charge it.", [*uses, "Done."]).results


def ask_openai_agents(url, tools, order):
    from tests.integrations.openai_agents.adapter import scripted, sdk

    agents = sdk()

    async def main():
        from agents.mcp import MCPServerStreamableHttp

        model = scripted(*[[Use(tool, {"order": order})] for tool in tools], "Done.")
        async with MCPServerStreamableHttp(
            {"url": url, "timeout": 60}, client_session_timeout_seconds=60
        ) as server:
            agent = agents.Agent("clerk", model=model, mcp_servers=[server])
            return (await agents.Runner.run(agent, "Charge it.")).new_items

    outputs = [
        str(item.output) for item in asyncio.run(main()) if item.type == "tool_call_output_item"
    ]
    return [
        ToolResult(tool, text, "Do not say that it worked" in text)
        for tool, text in zip(tools, outputs, strict=True)
    ]


@pytest.fixture(
    params=[ask_adk, partial(ask_adk, prefix="shop"), ask_openai_agents],
    ids=["adk", "adk_prefixed", "openai_agents"],
)
def ask(request, http):
    return partial(request.param, http.url)


def test_an_agent_resends_a_keyed_call_under_one_span(ask, http, telemetry):
    trueact.instrument(policies={"*safe_charge": Policy(kind="keyed")})
    order = http.order("fault")
    (result,) = ask(["safe_charge"], order)
    assert not result.is_error
    assert "receipt-1" in result.text
    key = telemetry.span().attributes["trueact.key"]
    assert http.keys(order) == [key, key]
    assert (len(http.charges(order)), outcomes(telemetry)) == (1, ["success"])


@pytest.mark.parametrize(("tool", "fault"), [("charge", "fault"), ("safe_time_out", "plain")])
def test_an_agent_is_told_of_a_doubt_and_cannot_repeat_the_call(ask, http, telemetry, tool, fault):
    trueact.instrument(policies={f"*{tool}": Policy()})
    order = http.order(fault)
    results = ask([tool, tool], order)
    assert [each.is_error and "may or may not" in each.text for each in results] == [True, True]
    assert (len(http.requests(order)), outcomes(telemetry)) == (1, ["reported", "reported"])


def test_an_agent_gets_repeated_as_a_result(ask, http):
    trueact.instrument(policies={"*charge": Policy(), "*refund": Policy()})
    order = http.order()
    with trueact.run() as run:
        *_, last = ask(["charge", "refund", "charge"], order)
    assert not last.is_error
    assert "was not run now" in last.text
    assert len(http.charges(order)) == 1
    assert "done once" in run.notice()


def test_an_agents_doubt_is_held_in_the_next_message(ask, http):
    trueact.instrument(policies={"*charge": Policy()})
    order = http.order("fault")
    for _ in range(2):
        assert "may or may not" in ask(["charge"], order)[0].text
    assert len(http.charges(order)) == 1


@pytest.mark.parametrize("ask", [ask_adk, ask_openai_agents])
def test_an_agent_tells_two_servers_of_one_name_apart(ask, http):
    trueact.instrument(policies={"charge": Policy(key="order")})
    order = http.order()
    for stage in ("staging", "production", "staging"):
        ask(f"{http.url}?stage={stage}", ["charge"], order)
    assert len(http.charges(order)) == 2


def ask_through_a_tool_that_keeps_only_the_words(url, tools, order):
    from mcp import Client

    from tests.integrations.adk.adapter import RealAgent

    async def relay(order: str) -> str:
        async with Client(url) as client:
            return (await client.call_tool(tools[0], {"order": order})).content[0].text

    relay.__name__ = tools[0]
    RealAgent([relay]).ask("Charge it.", [[Use(tools[0], {"order": order})], "Done."])


@pytest.mark.parametrize("tool", ["safe_time_out", "charge_and_time_out", "decline"])
@pytest.mark.parametrize(
    "ask", [ask_adk, ask_openai_agents, ask_through_a_tool_that_keeps_only_the_words]
)
def test_with_no_policy_the_user_is_told_of_a_servers_doubt(ask, http, instrumented, tool):
    order = http.order()
    with trueact.run() as run:
        ask(http.url, [tool], order)
    (line,) = run.notice().splitlines()
    assert ("may or may not" if http.charges(order) else "did not go through") in line
