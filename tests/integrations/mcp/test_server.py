"""Trueact in an MCP server."""

import asyncio
import json
import subprocess
import uuid

import pytest

import trueact
import trueact_mcp
from tests.integrations.mcp.test_client import call, text
from tests.support.flavours import eventually
from tests.support.telemetry import spans_in
from tests.support.wording import REPEAT
from trueact import Policy, Retry

pytest_plugins = ["tests.support.telemetry"]
pytestmark = pytest.mark.anyio


def new_key():
    return {"trueact/key": str(uuid.uuid4())}


def local(books, **options):
    from tests.integrations.mcp.shop import build

    return build(books, **options)


def connect(server):
    from mcp import Client

    return Client(server)


async def test_one_key_is_one_effect_and_other_keys_or_none_are_distinct(http):
    async with http.client() as client:
        for tool in ("safe_charge", "safe_charge_async"):
            order, key = http.order(), new_key()
            results = [
                await client.call_tool(tool, {"order": order}, meta=meta)
                for meta in (key, key, new_key(), None, None)
            ]
            numbers = [each.structured_content["number"][-1] for each in results]
            assert numbers == ["1", "1", "2", "3", "4"]
            assert [REPEAT in text(each) for each in results] == [False, True, False, False, False]
            assert len(http.charges(order)) == 4


async def test_without_the_hook_a_key_does_nothing(stdio):
    key = new_key()
    async with connect(local(stdio)) as client:
        for _ in range(2):
            await client.call_tool("safe_charge", {"order": "a"}, meta=key)
    assert len(stdio.charges("a")) == 2


@pytest.mark.parametrize("shop", ["stdio", "http"], indirect=True)
async def test_a_keyed_client_resends_and_gets_the_result(shop):
    trueact.instrument(policies={"safe_charge": Policy(kind="keyed", retry=Retry(attempts=2))})
    order = shop.order("drop")
    with trueact.run():
        result = await call(shop, "safe_charge", order)
        if not shop.url:  # The process has died, so only a new one can be asked.
            assert "may or may not" in text(result)
            result = await call(shop, "safe_charge", order)
    assert (result.is_error, result.structured_content) == (False, {"number": "receipt-1"})
    assert (len(shop.requests(order)), len(shop.charges(order))) == (2, 1)


async def test_parallel_requests_share_an_effect_only_by_key(http):
    order, key = http.order(), new_key()
    async with http.client() as client:
        metas = [key, key, key, None, None]
        calls = [client.call_tool("safe_charge", {"order": order}, meta=meta) for meta in metas]
        await asyncio.gather(*calls)
    assert len(http.charges(order)) == 3


async def test_a_business_key_holds_and_does_not_show_a_stranger_the_result(http):
    order = http.order()
    first, second = [await call(http, "safe_once", order) for _ in range(2)]
    assert "receipt-1" in text(first)
    assert "receipt" not in second.model_dump_json()
    assert "succeeded" in text(second)
    assert len(http.charges(order)) == 1


async def test_two_principals_with_one_key_are_distinct(stdio):
    from mcp.server.auth.middleware.auth_context import auth_context_var
    from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
    from mcp.server.auth.provider import AccessToken

    key, numbers = new_key(), []
    async with connect(trueact_mcp.protect(local(stdio))) as client:
        for subject in ("ann", "bob", "ann"):
            token = AccessToken(token=uuid.uuid4().hex, client_id="app", scopes=[], subject=subject)
            reset = auth_context_var.set(AuthenticatedUser(token))
            result = await client.call_tool("safe_charge", {"order": "a"}, meta=key)
            auth_context_var.reset(reset)
            numbers.append(result.structured_content["number"])
    assert numbers == ["receipt-1", "receipt-2", "receipt-1"]


async def test_a_middlewares_tenant_scopes_a_business_key(stdio):
    async def open_run(context, call_next):
        async with trueact.run(tenant=(context.meta or {}).get("tenant")):
            return await call_next(context)

    server = trueact_mcp.protect(local(stdio))
    server.middleware.append(open_run)
    async with connect(server) as client:
        results = [
            await client.call_tool("safe_once", {"order": "a"}, meta={"tenant": tenant})
            for tenant in ("east", "west", "east")
        ]
    assert [each.structured_content["number"][-1] for each in results] == ["1", "2", "1"]


async def test_a_run_around_the_server_does_not_merge_its_clients(stdio):
    async with trueact.run(), connect(trueact_mcp.protect(local(stdio))) as client:
        for _ in range(2):
            await client.call_tool("safe_charge", {"order": "a"})
    assert len(stdio.charges("a")) == 2


@pytest.mark.parametrize("key", ["", "1", 12345, {"a": 1}, "x" * 256])
async def test_a_bad_key_is_refused(http, key):
    order = http.order()
    async with http.client() as client:
        result = await client.call_tool("safe_charge", {"order": order}, meta={"trueact/key": key})
    assert result.is_error
    assert "16 to 255 characters" in text(result)
    assert not http.charges(order)


async def test_guidance_reaches_a_plain_client_and_exception_text_does_not(http):
    async with http.client() as client:
        refuted, keyed, keyless, slip = [
            await client.call_tool(tool, {"order": http.order()}, meta=meta)
            for tool, meta in [
                ("safe_no_op", None),
                ("safe_time_out", new_key()),
                ("safe_time_out", None),
                ("safe_slip", None),
            ]
        ]
    assert refuted.is_error
    assert "a check found no effect" in text(refuted)
    assert refuted.meta["trueact/effect"] == "absent"
    for each in (keyed, keyless, slip):
        assert (each.is_error, each.meta["trueact/effect"]) == (True, "unknown")
        assert "may or may not" in text(each)
        assert "secret" not in each.model_dump_json()
    assert "is safe" in text(keyed)
    assert "is safe" not in text(keyless)
    assert "do not repeat it" in text(keyless)


@pytest.mark.parametrize("tool", ["safe_time_out", "safe_slip", "charge_and_time_out"])
async def test_a_trueact_client_keeps_the_servers_doubt(http, tool):
    trueact.instrument(policies={tool: Policy()})
    order = http.order()
    with trueact.run() as run:
        results = [await call(http, tool, order) for _ in range(2)]
    assert all(each.is_error and "may or may not" in text(each) for each in results)
    assert [each.effect for each in run.calls] == ["unknown", "unknown"]
    assert len(http.charges(order)) == len(http.requests(order)) == 1


async def test_with_no_policy_the_servers_doubt_is_listed_and_returned(http):
    trueact.instrument()
    with trueact.run() as run:
        result = await call(http, "safe_time_out", http.order())
    assert (result.is_error, result.meta["trueact/effect"]) == (True, "unknown")
    assert "may or may not" in run.notice()


async def test_a_lost_result_is_a_success_to_a_trueact_client(http):
    trueact.instrument(policies={"safe_lost_result": Policy()})
    order = http.order()
    result = await call(http, "safe_lost_result", order)
    assert (result.is_error, len(http.charges(order))) == (False, 1)
    assert "succeeded" in text(result)


@pytest.mark.parametrize("with_instrument", [False, True])
async def test_the_native_form_protects_undecorated_tools_on_mcps_own_span(
    stdio, with_instrument, telemetry, monkeypatch
):
    monkeypatch.setattr("mcp.shared._otel._tracer", telemetry.tracer)  # Chosen once, on import.
    if with_instrument:
        trueact.instrument()
    server, key = trueact_mcp.protect(local(stdio), policies={"charge": Policy()}), new_key()
    async with connect(server) as client:
        assert (await client.call_tool("charge", {"order": "a", "amount": "x"}, meta=key)).is_error
        for _ in range(2):
            assert not (await client.call_tool("charge", {"order": "a"}, meta=key)).is_error
    assert len(stdio.charges("a")) == 1
    served = [span for span in telemetry.spans() if span.attributes.get("trueact.key")]
    assert [span.name for span in served] == ["tools/call charge"] * 2
    assert not telemetry.spans("invoke_agent")


async def test_a_tool_that_calls_another_makes_steps_of_its_own(stdio):
    from mcp.server.mcpserver import Context

    server, key = trueact_mcp.protect(local(stdio)), new_key()

    @server.tool()
    @trueact.verified(kind="idempotent")
    async def charge_twice(order: str, context: Context) -> None:
        for _ in range(2):
            await server.call_tool("safe_charge", {"order": order}, context)

    async with connect(server) as client:
        for _ in range(2):
            assert not (await client.call_tool("charge_twice", {"order": "a"}, meta=key)).is_error
    assert len(stdio.charges("a")) == 2


async def test_a_client_and_a_server_in_one_process_do_not_wait_for_each_other(stdio):
    trueact.instrument(policies={"safe_once": Policy(key="order", kind="keyed")})
    async with connect(local(stdio)) as client:
        result = await client.call_tool("safe_once", {"order": "fault"})
    assert result.structured_content == {"number": "receipt-1"}
    assert len(stdio.charges("fault")) == 1


async def test_the_trace_continues_in_the_server(http, telemetry):
    trueact.instrument()
    await call(http, "safe_charge", http.order())
    trace_id, path = f"0x{telemetry.span().context.trace_id:032x}", http.folder / "spans.jsonl"
    eventually(lambda: path.exists() and trace_id in path.read_text())
    (served,) = [span for span in spans_in(path) if span["context"]["trace_id"] == trace_id]
    assert served["attributes"]["trueact.outcome"] == "success"


def test_standard_output_carries_only_the_protocol(stdio):
    client = {"protocolVersion": "2025-11-25", "capabilities": {}}
    client["clientInfo"] = {"name": "test", "version": "1"}
    tool = {"name": "safe_time_out", "arguments": {"order": "a"}}
    messages = [
        {"id": 1, "method": "initialize", "params": client},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": tool},
    ]
    variables = stdio.variables | {"TRUEACT_CHAOS": "slow:delay=0.01"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(stdio.command, env=variables, text=True, **pipes) as server:
        try:
            for message in messages:
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
                if "id" in message:
                    assert json.loads(server.stdout.readline())["id"] == message["id"]
            out, err = server.communicate(timeout=60)
        finally:
            server.kill()
    assert out == ""
    assert "trueact.call" in err


@pytest.mark.parametrize("side", ["server", "client"])
async def test_pending_work_is_said_to_be_so_beside_its_structured_result(side):
    from mcp.server.mcpserver import MCPServer

    from tests.integrations.mcp.shop import Receipt

    def ship(order: str) -> Receipt:
        return Receipt(number="job-1")

    def find(order):
        return trueact.current().key and trueact.Pending("queued")

    server = MCPServer("carrier")
    server.tool()(trueact.verified(postcondition=find)(ship) if side == "server" else ship)
    trueact.instrument(policies={"ship": Policy(postcondition=find)} if side == "client" else {})
    with trueact.run():
        async with connect(server) as client:
            result = await client.call_tool("ship", {"order": "a"})
    assert (result.is_error, result.structured_content) == (False, {"number": "job-1"})
    assert text(result).count("is not done yet (queued)") == 1
