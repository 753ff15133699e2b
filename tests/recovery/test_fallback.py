"""A read's fallback: when it is used, whose data it is, and how it is labelled."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import trueact
from tests.integrations.contract import Use
from tests.integrations.test_conformance import AGENTS
from tests.support.bank import ServiceError
from trueact import ConfigError, Policy, Retry, verified
from trueact.recovery import Dated, Fallback, _last_good

pytest_plugins = ["tests.support.telemetry"]

ONCE = Policy(kind="read", retry=Retry(attempts=1))
CACHED = Policy(kind="read", retry=Retry(attempts=1), fallback=Fallback(max_age=600))


def service(*answers):
    """A read that gives these in turn. A number is an error's status."""
    left = list(answers)

    def stock(item: str = "a"):
        """How many are left."""
        if isinstance(answer := left.pop(0), int):
            raise ServiceError(answer)
        return answer

    return stock


def hours_ago(hours):
    return datetime.now(UTC) - timedelta(hours=hours)


@pytest.fixture(autouse=True)
def afresh():
    yield
    _last_good.last_good.clear()


def test_the_last_good_result_comes_once_retries_are_spent(
    flavour, run, telemetry, trueact_sandbox
):
    read = service({"left": [3]}, 503, {"left": [2]}, 429, 503, 503, 503)
    stock = flavour.verified(CACHED, retry=Retry(attempts=2))(read)
    stock()
    stock()["left"].clear()
    assert run.notice() == ""
    trueact_sandbox.sleep(300)
    stock().value["left"].clear()
    dated = stock()
    assert (dated.value, dated.source) == ({"left": [2]}, "an earlier call")
    assert 300 <= dated.age < 400
    assert run.outcome == "silent"
    assert "stock failed, so it gave data from an earlier call" in run.notice()
    assert run.outcome == "reported"
    event = telemetry.spans("execute_tool")[-1].events[-1]
    assert (event.name, event.attributes["action"]) == ("trueact.recovery", "use_cached")
    assert event.attributes["age"] == pytest.approx(dated.age, abs=0.01)


def test_code_cannot_take_it_for_the_value():
    dated = Dated({"allowed": False}, hours_ago(3))
    for use in (bool, len, list, lambda it: it["allowed"], lambda it: it + 1):
        with pytest.raises(TypeError):
            use(dated)
    assert "3 hours old" in str(dated)
    assert "3 hours old" in repr(dated)


def test_a_result_past_max_age_is_not_used(run, trueact_sandbox):
    stock = verified(CACHED)(service("3", 503))
    stock()
    trueact_sandbox.sleep(601)
    with pytest.raises(ServiceError):
        stock()


@pytest.mark.parametrize("code", [400, 401, 403, 404, 410])
@pytest.mark.parametrize("retried", [(), ServiceError])
def test_what_was_withdrawn_stays_withdrawn(run, code, retried):
    stock = verified(CACHED, retry=Retry(attempts=1, on=retried))(service("3", code, 503))
    stock()
    if code == 400 and retried:
        assert stock().value == "3"
        return
    for _ in range(2):
        with pytest.raises(ServiceError):
            stock()


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({"tenant": "t"}, {"tenant": "t"}, False),
        ({"conversation": "c"}, {"conversation": "c"}, True),
        ({"tenant": "t", "conversation": "c"}, {"tenant": "u", "conversation": "c"}, False),
        ({"tenant": "t"}, {"conversation": "t"}, False),
        ({}, {}, False),
    ],
)
def test_who_shares_a_result(first, second, is_shared):
    stock = verified(CACHED)(service("3", 503))
    with trueact.run(**first):
        stock()
    with trueact.run(**second):
        assert falls_back(stock) == is_shared


def falls_back(read, *arguments):
    try:
        return isinstance(read(*arguments), Dated)
    except ServiceError:
        return False


def test_a_default_and_its_value_are_one_call(run):
    read = service("3", 404, 503)

    @verified(CACHED)
    def stock(item="apples", client=read):
        return client()

    stock()
    assert not falls_back(stock, "APPLES".lower())
    assert not falls_back(stock)


def test_outside_a_run_nothing_is_kept():
    stock = verified(CACHED)(service("3", 503))
    stock()
    assert not falls_back(stock)


def test_arguments_closures_and_objects_are_kept_apart(run):
    mine, theirs = (verified(CACHED)(service(*each)) for each in (["3", 503, 503], [503]))
    mine("a")
    assert not falls_back(mine, "b")
    assert not falls_back(theirs, "a")
    assert falls_back(mine, "a")

    class Shop:
        def __init__(self, account, *answers):
            self.account, self.read = account, service(*answers)

        @verified(CACHED)
        def stock(self):
            return self.read()

    shop = Shop("ada", "3", 503, 503, "4")
    shop.stock()
    assert not falls_back(Shop("ada", 503).stock)
    assert falls_back(shop.stock)
    shop.account = "bob"
    assert not falls_back(shop.stock)
    shop.trueact_id = (other := Shop("bob", 503)).trueact_id = "bob"
    shop.stock()
    assert falls_back(other.stock)


def test_a_tool_with_an_injected_context_shares_nothing_within_a_tenant():
    read = service("3", 503)

    @verified(CACHED)
    def inbox(tool_context):
        return read()

    with trueact.run(tenant="t"):
        inbox("ada's")
    with trueact.run(tenant="t"):
        assert not falls_back(inbox, "bob's")


@pytest.mark.parametrize("limit", [("MAX_REMEMBERED", 2), ("MAX_VALUE_BYTES", 8)])
def test_memory_is_bounded(run, monkeypatch, limit):
    monkeypatch.setattr(_last_good, *limit)
    stock = verified(CACHED)(service("1", "2", "3", 503, 503, 503))
    for item in "abc":
        stock(item)
    assert [falls_back(stock, item) for item in "abc"] == [False, True, True]


def test_a_postcondition_never_gets_old_data(run, trueact_sandbox):
    stock, seen = verified(CACHED)(service("3", *[503] * 50)), []
    stock()

    @verified(postcondition=lambda: seen.append(stock()) or True)
    def restock():
        return "done"

    restock()
    assert not seen
    assert run.calls[-1].effect == "unverified"


@pytest.mark.parametrize("hours", [2, 25, -1, None])
def test_another_function(flavour, run, telemetry, hours):
    def snapshot(item):
        return Dated(f"{item}: 3", hours_ago(hours + 0))

    fallback = Fallback(max_age=timedelta(days=1), to=snapshot)
    stock = flavour.verified(ONCE, fallback=fallback)(service(503))
    if hours != 2:
        with pytest.raises(ServiceError, match="The fallback, snapshot, "):
            stock("b")
        return
    dated = stock("b")
    assert (dated.value, dated.source, round(dated.age / 3600)) == ("b: 3", "snapshot", 2)
    assert telemetry.span().events[-1].attributes["action"] == "switch_tool"


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda: Policy(fallback=Fallback(max_age=1)), 'only kind="read"'),
        (lambda: verified(CACHED, kind="idempotent"), 'only kind="read"'),
        (lambda: Policy(kind="read", fallback=print), "give a trueact.recovery.Fallback"),
        (lambda: Fallback(max_age=None), "max_age"),
        (lambda: Fallback(max_age=float("inf")), "finite"),
        (lambda: Fallback(max_age=1, changes="price"), "'cost'"),
        (lambda: Fallback(max_age=1, approve=bool), "never be asked"),
        (lambda: Dated(1, datetime(2026, 1, 1)), "time zone"),
        (lambda: switching(lambda itme: None), "Did you mean 'item'"),
        (lambda: switching(lambda: 3)(), "how old its data is"),
    ],
)
def test_wrong_use(wrong, words):
    with pytest.raises(ConfigError, match=words):
        wrong()


def switching(other):
    return verified(ONCE, fallback=Fallback(max_age=1, to=other))(service(503))


@pytest.mark.parametrize("form", ["decorator", "policy"])
@pytest.mark.parametrize("framework", AGENTS)
def test_the_model_reads_the_label(framework, form):
    fallback = Fallback(max_age=86400, to=lambda: Dated({"left": 3}, hours_ago(9), "the snapshot"))
    policy = Policy(kind="read", retry=Retry(attempts=1), fallback=fallback)
    read = service(503)

    def stock(item: str) -> dict[str, int]:
        """How many are left."""
        return read()

    trueact.instrument(policies={"stock": policy} if form == "policy" else {})
    tool = verified(policy)(stock) if form == "decorator" else stock
    agent = AGENTS[framework]([tool], mode=AGENTS[framework].modes[0])
    (result,) = agent.ask("Any left?", [[Use("stock", {"item": "a"})], "Three."]).results
    assert all(words in result.text for words in ("the snapshot", "9 hours old", "left", "3"))


def test_an_artifact_stays_out_of_the_models_text(run):
    from langchain_core.tools import tool

    @tool(response_format="content_and_artifact")
    @verified(CACHED)
    async def stock():
        """How many are left."""
        return read()

    read = service(("3 left", "the rows"), 503)
    trueact.instrument()
    for id in "12":
        call = {"type": "tool_call", "name": "stock", "args": {}, "id": id}
        message = asyncio.run(stock.ainvoke(call))
    assert message.text.startswith("Not live")
    assert message.text.endswith("\n3 left")
    assert message.artifact == "the rows"


@pytest.mark.parametrize(("returns", "is_error"), [(str, False), (dict[str, int], True)])
def test_an_mcp_client_gets_the_label_whatever_the_output_schema(returns, is_error):
    from mcp import Client
    from mcp.server import MCPServer

    def stock(item: str) -> returns:
        raise ServiceError(503)

    async def call():
        async with Client(server) as client:
            return await client.call_tool("stock", {"item": "a"})

    trueact.instrument()
    server, fallback = MCPServer("shop"), Fallback(max_age=86400, to=lambda: Dated(3, hours_ago(9)))
    server.tool()(verified(ONCE, fallback=fallback)(stock))
    result = asyncio.run(call())
    assert "9 hours old" in result.content[0].text
    assert result.is_error == is_error
