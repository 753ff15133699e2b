"""Faults, with the effects counted at the server."""

import json

import pytest

import trueact
from tests.proxy.host import command_of, doubts, effect, on_a_loop, proxied, said, started, until
from trueact import calls

CHECK = {"tool": "look", "arguments": {"order": "{order}"}, "contains": "{order}"}
CHECKED = {"pay": {"postcondition": CHECK, "settle": 0.05}}


@pytest.mark.parametrize(
    "fault", ["die_after", "internal", "raised", "timed_out", "hung_up", "hold"]
)
@on_a_loop
async def test_a_host_that_retries_pays_twice_without_the_proxy_and_once_with_it(shop, fault):
    async def pay(connect, order):
        shop.will(fault)
        for count in (len(shop.effects) + 1, 0):
            async with connect() as host:
                id = host.begin_call("pay", order=order)
                if count:
                    await until(lambda: len(shop.effects) == count)  # noqa: B023
                    host.cancel(id)
                else:
                    return (await host.reply(id))["result"]
        return None

    await pay(lambda: started(*command_of(shop)), "direct")
    last = await pay(lambda: proxied(shop), "proxied")
    assert [order for _, order in shop.effects] == ["direct", "direct", "proxied"]
    assert (last["isError"], effect(last), len(doubts())) == (True, "unknown", 1)


@on_a_loop
async def test_a_doubt_holds_its_rewordings_until_a_person_settles_it(shop):
    async with proxied(shop, window=1e-6) as host:
        shop.will("die_after")
        assert "may or may not" in said(await host.call("pay", order="A1", memo="rent"))
    async with proxied(shop, window=1e-6) as host:
        assert "was not run" in said(await host.call("pay", order="A1", memo="Rent"))
        await host.call("pay", order="B2")
        calls.resolve(doubts()[0].id, applied=True, reason="I looked")
        assert "succeeded" in said(await host.call("pay", order="A1", memo="rent"))
    assert shop.effects == [["pay", "A1", "rent"], ["pay", "B2"]]


@pytest.mark.parametrize("refusals", [0, 10])
@on_a_loop
async def test_a_reply_after_a_cancellation_settles_the_doubt(shop, monkeypatch, refusals):
    def busy_at_first(*args, **kwargs):
        if errors:
            raise errors.pop()
        return resolve(*args, **kwargs)

    resolve, errors = calls.resolve, [trueact.Refused("It is still running.")] * refusals
    monkeypatch.setattr(calls, "resolve", busy_at_first)
    monkeypatch.setattr("trueact_mcp._proxy.calls._SETTLE_PAUSE", 0)
    async with proxied(shop) as host:
        shop.will("hold")
        id = host.begin_call("pay", order="A1")
        await until(lambda: shop.effects)
        host.cancel(id)
        await until(doubts)
        host.send(method="test/release")
        await until(lambda: not doubts())
        assert said(await host.call("pay", order="A1")).startswith("done 1\nNote")
    assert shop.received("notifications/cancelled")[0]["params"] == {"requestId": id}
    assert (host.replies(id), len(shop.effects)) == ([], 1)


@pytest.mark.parametrize("fault", ["invalid", "declined"])
@on_a_loop
async def test_a_refusal_leaves_no_doubt(shop, fault):
    async with proxied(shop) as host:
        shop.will(fault)
        await host.call("pay", order="A1")
        assert said(await host.call("pay", order="A1")) == "done 1"


@pytest.mark.parametrize("fault", ["die_before", "die_after", "internal"])
@on_a_loop
async def test_a_postcondition_settles_it_with_no_person(shop, fault):
    shop.add("effects", ["pay", "A10"])
    async with proxied(shop, tool=CHECKED) as host:
        shop.will(fault)
        result = await host.call("pay", order="A1")
    assert (result.get("isError"), doubts()) == (None, [])
    assert shop.effects == [["pay", "A10"], ["pay", "A1"]]


@on_a_loop
async def test_a_postcondition_refutes_a_false_success(shop):
    async with proxied(shop, tool=CHECKED) as host:
        shop.will("lie")
        result = await host.call("pay", order="A1")
    assert result["isError"]
    assert "a check found no effect" in said(result)


@pytest.mark.parametrize(("not_found", "sends"), [(None, 1), ("No such order", 2)])
@on_a_loop
async def test_a_failed_check_is_no_absence_unless_the_file_says_so(shop, not_found, sends):
    tool = {"pay": {"postcondition": CHECK | {"not_found": not_found}, "settle": 0}}
    async with proxied(shop, tool=tool) as host:
        shop.will("die_before", *["check:declined"] * (1 if not_found else 10))
        await host.call("pay", order="A1")
    assert sum(each["params"]["name"] == "pay" for each in shop.received("tools/call")) == sends


@on_a_loop
async def test_an_idempotent_call_is_resent_unless_another_has_followed(shop):
    async with proxied(shop) as host:
        shop.will("die_before")
        assert said(await host.call("light", on=False)) == "done 1"
        shop.will("hold")
        on = host.begin_call("light", on=True)
        await host.call("light", on=False)
        await host.ask("test/die")
        assert "not sent again" in json.dumps(await host.reply(on))
        assert [on for _, on in shop.effects] == [False, True, False]
        await host.call("light", on=True)
    assert shop.effects[-1] == ["light", True]


@on_a_loop
async def test_a_keyed_call_is_resent_under_its_key(shop):
    async with proxied(shop, tool={"pay": {"kind": "keyed"}}) as host:
        shop.will("die_before")
        await host.call("pay", order="A1")
    first, second = (each["params"]["_meta"]["trueact/key"] for each in shop.received("tools/call"))
    assert first == second


@on_a_loop
async def test_with_no_ledger_a_write_is_not_sent(shop, tmp_path):
    (tmp_path / "ledger.db").write_text("This is no database." * 100)
    async with proxied(shop) as host:
        assert "was not sent" in said(await host.call("pay", order="A1"))
    assert shop.effects == []


@pytest.mark.parametrize(("fault", "attempts"), [("lost_reply", 1), ("lost_request", 2)])
@on_a_loop
async def test_chaos_is_survived(shop, fault, attempts, monkeypatch):
    monkeypatch.setenv("TRUEACT_CHAOS", f"{fault}:times=1,tool=pay")
    async with proxied(shop, tool=CHECKED) as host:
        result = await host.call("pay", order="A1")
    assert ("succeeded" if fault == "lost_reply" else "done 1") in said(result)
    assert (len(shop.effects), calls.find("applied")[0].attempts) == (1, attempts)


@pytest.mark.parametrize("fault", ["corrupt", "truncate", "empty", "schema", "no_op"])
@on_a_loop
async def test_chaos_spoils_a_result_and_not_the_protocol(shop, fault, monkeypatch):
    from mcp.types import CallToolResult

    monkeypatch.setenv("TRUEACT_CHAOS", f"{fault}:p=1")
    async with proxied(shop) as host:
        for _ in range(2):
            result = await host.call("pay", order="A1")
            CallToolResult.model_validate(result)
            assert "done 1" not in said(result)


@on_a_loop
async def test_observing_changes_nothing(shop, tmp_path):
    trueact.configure(mode="observe")
    async with proxied(shop, tool={"pay": {"key": "odrer"}}) as host:
        shop.will("internal", "die_after")
        assert (await host.call("pay", order="A1"))["error"]["message"] == "It broke"
        assert "stopped" in (await host.call("pay", order="A1"))["error"]["message"]
        for count in (3, 4):
            assert await host.call("pay", order="A1") == {
                "content": [{"type": "text", "text": f"done {count}"}]
            }
    assert not (tmp_path / "ledger.db").exists()
