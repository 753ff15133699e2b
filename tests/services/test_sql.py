"""`services.sql` on real PostgreSQL and SQLite. The table's own rows count the orders."""

import asyncio
import contextlib
import inspect
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm

import trueact
from tests.ledger.workers import Victim
from tests.services import commits
from tests.services.commits import INSERT, CommitRelay
from tests.support import servers
from tests.support.flavours import Tool, eventually, in_background
from tests.wire.cutting import done
from tests.wire.services import Service
from trueact import ConfigError, InDoubt, Retry, calls, services, verified
from trueact._engine.claim import Claim
from trueact.services import _sql, _sql_markers
from trueact.services._sql_writes import MarkedWrites

STYLES = ["plain", "block", "plain_async", "core", "session", "session_async", "asyncpg"]


class Shop:
    def __init__(self, direct, url, relay=None):
        self.direct, self.url, self.relay, self.engines = direct, url, relay, []

    def count(self, rows="orders"):
        return self.direct.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

    def tool(self, body="plain", is_ready=True, one_write=False, **options):
        """`body` is a function, or names a style."""
        source = self.url
        if isinstance(body, str):
            source, body = getattr(commits, body)(self.url)
        self.engines += [source] * isinstance(source, sqlalchemy.Engine)
        policy = services.sql(source, one_write=one_write) if is_ready else trueact.Policy()
        return Tool(verified(policy, **options)(body), inspect.iscoroutinefunction(body))

    def insert(self, **options):
        with psycopg.connect(self.url, **options) as connection:
            connection.execute(INSERT)

    def close(self):
        for engine in self.engines:
            engine.dispose()


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres("fsync=off") as server:
        yield server


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr("trueact._runtime.runtimes.Runtime.jitter", lambda _: -1.0)


@pytest.fixture
def shop(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as direct, CommitRelay(postgres.port) as r:
        direct.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        direct.execute("CREATE TABLE orders (id serial PRIMARY KEY, name text)")
        url = postgres.url.replace(str(postgres.port), str(r.open().port))
        with contextlib.closing(Shop(direct, url, r)) as opened:
            yield opened


@pytest.fixture
def small_shop(tmp_path):
    with contextlib.closing(sqlite3.Connection(tmp_path / "shop.db")) as direct:
        direct.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, name TEXT)")
        with contextlib.closing(Shop(direct, f"sqlite:///{tmp_path}/shop.db")) as opened:
            yield opened


def left_in_doubt(shop, fault, tool):
    shop.relay.fault = fault
    with trueact.run(), pytest.raises(InDoubt):
        tool()
    assert shop.relay.fault is None


@pytest.mark.parametrize(
    ("style", "fault"), [*((style, "lost_request") for style in STYLES), ("plain", "lost_reply")]
)
def test_a_lost_commit_needs_no_person(shop, style, fault):
    tool, shop.relay.fault = shop.tool(style), fault
    with trueact.run() as run:
        tool()
        tool()
    assert (shop.relay.fault, shop.count(), run.outcome, calls.find()) == (None, 1, "success", [])


@pytest.mark.parametrize(("fault", "orders"), [("lost_request", 0), ("lost_reply", 1)])
def test_with_no_marker_it_does(shop, fault, orders):
    left_in_doubt(shop, fault, shop.tool(is_ready=False))
    assert shop.count() == orders


def test_with_no_protection_a_retry_orders_twice(shop):
    shop.relay.fault = "lost_reply"
    with pytest.raises(psycopg.OperationalError):
        shop.insert()
    shop.insert()
    assert shop.count() == 2


def killed(shop, fault, first=lambda: None, **options):
    """A worker gets SIGKILL at the fault. Its successor's tool is returned."""

    def order(name: str) -> None:
        first()
        shop.insert()

    order.trueact_id, victim = "shop", Victim()
    trueact.configure(lease=0.3)
    shop.relay.fault, shop.relay.on_fault = fault, victim.kill
    victim.run(lambda: shop.tool(order, key="name", name="order")("A"))
    eventually(lambda: not any(entry.live for entry in calls.find()), 60)
    return shop.tool(order, key="name", name="order", **options)


def test_a_worker_killed_before_its_commit_arrives(shop):
    order = killed(shop, "lost_request")
    assert shop.count() == 0
    order("A")
    assert (shop.count(), calls.find()) == (1, [])


def test_a_worker_killed_once_its_commit_is_made(shop):
    order = killed(shop, "lost_reply", one_write=True)
    assert [entry.state for entry in calls.verify()] == ["applied"]
    order("A")
    assert (shop.count(), calls.find()) == (1, [])


def test_a_commit_alone_does_not_show_that_a_killed_tool_was_done(shop):
    order = killed(shop, "lost_reply")
    with pytest.raises(InDoubt, match="one_write=True"):
        order("A")
    assert shop.count() == 1


def test_a_worker_killed_after_another_write_is_not_sent_again(shop, tmp_path):
    order = killed(shop, "lost_request", lambda: (tmp_path / "label").write_text(""))
    with pytest.raises(InDoubt):
        order("A")
    assert shop.count() == 0


@pytest.mark.parametrize("isolation", ["read\\ committed", "serializable"])
def test_a_check_waits_for_a_commit_that_is_in_flight(shop, monkeypatch, isolation):
    monkeypatch.setenv("PGOPTIONS", f"-c default_transaction_isolation={isolation}")
    tool, shop.relay.fault = shop.tool(), "late"
    call = in_background(tool)
    eventually(lambda: shop.count("pg_locks WHERE NOT granted"), 60)
    shop.relay.deliver.set()
    call.result(60)
    assert shop.count() == 1


def test_a_commit_that_never_comes_is_ended_by_the_server(shop, monkeypatch):
    monkeypatch.setattr(_sql_markers, "IDLE_SECONDS", 1)
    tool, shop.relay.fault = shop.tool(retry=Retry(10)), "late"
    tool()
    assert (shop.relay.fault, shop.count()) == (None, 1)


def test_a_thread_that_commits_after_its_attempt_was_found_absent_is_refused(shop):
    go_on, late = threading.Event(), []

    def place() -> None:
        if not late:
            late.append(in_background(lambda: (go_on.wait(), shop.insert())))
            raise TimeoutError
        shop.insert()

    try:
        shop.tool(place)()
    finally:
        go_on.set()
    assert "marker row" in late[0].exception(60).__notes__[0]
    assert shop.count() == 1


def test_a_call_that_is_cancelled_during_its_commit_is_settled_by_its_repeat(shop):
    @verified(services.sql(shop.url, one_write=True), key=trueact.Key(scope="tenant"))
    async def place() -> None:
        await asyncio.to_thread(shop.insert)  # It outlives the attempt.

    is_struck, is_cancelled = threading.Event(), threading.Event()
    shop.relay.fault = "lost_reply"
    shop.relay.on_fault = lambda: (is_struck.set(), is_cancelled.wait(60))

    async def twice():
        first = asyncio.create_task(place())
        await asyncio.to_thread(is_struck.wait, 60)
        first.cancel()
        await asyncio.wait([first])
        is_cancelled.set()
        await place()

    asyncio.run(twice())
    assert (shop.count(), calls.find()) == (1, [])


def test_a_server_that_is_back_soon_settles_the_call(shop, monkeypatch):
    monkeypatch.setattr(_sql, "RESTART_SECONDS", 60)
    refusals = []

    def connect():
        return psycopg.connect(shop.url, **({"dbname": refusals.pop()} if refusals else {}))

    shop.relay.fault, shop.relay.on_fault = "lost_reply", lambda: refusals.extend(["gone"] * 3)
    verified(services.sql(connect))(commits.plain(shop.url)[1])()
    assert (refusals, shop.count()) == ([], 1)


def test_a_rollback_releases_the_call(shop):
    errors = [ValueError("no stock")]

    def place() -> None:
        with psycopg.connect(shop.url) as connection:
            connection.execute(INSERT)
            if errors:
                raise errors.pop()

    tool = shop.tool(place)
    with trueact.run():
        with pytest.raises(ValueError, match="no stock"):
            tool()
        assert (shop.count("trueact_markers WHERE value = 'committed'"), calls.find()) == (0, [])
        tool()
    assert shop.count() == 1


def test_savepoints_and_a_search_path_do_not_move_the_marker(shop):
    def place() -> None:
        with psycopg.connect(shop.url) as connection, connection.transaction():
            with connection.transaction(force_rollback=True):
                connection.execute(INSERT)
            with connection.transaction():
                connection.execute(INSERT)
            connection.execute("SET search_path = pg_catalog")

    shop.relay.fault = "lost_reply"
    shop.tool(place)()
    assert (shop.relay.fault, shop.count()) == (None, 1)


def test_a_tool_that_changes_no_row_is_taken_at_its_word(shop):
    def cancel() -> str:
        with psycopg.connect(shop.url) as connection:
            return f"{connection.execute('DELETE FROM orders').rowcount} cancelled"

    assert shop.tool(cancel)() == "0 cancelled"


def test_a_marker_does_not_say_that_the_order_still_stands(shop):
    place = shop.tool()
    cancel = verified(lambda: shop.direct.execute("DELETE FROM orders").rowcount, name="cancel")
    with trueact.run():
        place()
        cancel()
        with pytest.raises(trueact.Repeated):
            place()


@pytest.mark.parametrize("other", ["autocommit", "transaction", "database", "file"])
def test_a_tool_that_wrote_before_its_lost_commit_is_not_sent_again(
    shop, postgres, other, tmp_path
):
    runs = []

    def place() -> None:
        runs.append(None)
        if other == "file":
            (tmp_path / "label.pdf").touch()
        else:
            url = shop.url.replace("/postgres", "/template1").replace("template1@", "postgres@")
            url = url if other == "database" else shop.url
            with psycopg.connect(url, autocommit=other == "autocommit") as connection:
                connection.execute("CREATE TEMP TABLE notes (x int); INSERT INTO notes VALUES (1)")
        shop.insert()

    left_in_doubt(shop, "lost_request", shop.tool(place))
    assert (len(runs), shop.count()) == (1, 0)


@pytest.mark.parametrize(
    ("way", "query", "runs"),
    [
        ("commit", "SELECT id FROM get_order()", 1),
        ("autocommit", "SELECT get_order(), 1", 1),
        ("left open", "SELECT id FROM get_order()", 1),
        ("rollback", "SELECT id FROM get_order()", 2),
        ("commit", "SELECT count(*) FROM orders WHERE name IN ('f(x)')", 2),
    ],
)
def test_a_query_that_may_have_written_is_not_sent_again(shop, way, query, runs):
    shop.direct.execute(
        f"CREATE FUNCTION get_order(OUT id int) AS $${INSERT} RETURNING id$$ LANGUAGE sql"
    )
    begun = []

    def place() -> None:
        begun.append(connection.execute(query))
        if len(begun) == 1:
            if way in ("commit", "rollback"):
                getattr(connection, way)()
            raise TimeoutError
        connection.commit()

    with (
        psycopg.connect(shop.url, autocommit=way == "autocommit") as connection,
        contextlib.suppress(InDoubt),
    ):
        shop.tool(place)()
    assert (len(begun), shop.count()) == (runs, "get_order" in query)


def test_a_postcondition_of_the_users_does_not_inherit_the_markers_finality(shop, trueact_sandbox):
    def place() -> None:
        runs.append(None)
        raise TimeoutError

    runs = []
    left_in_doubt(shop, None, shop.tool(place, postcondition=lambda: False))
    assert len(runs) == 1


def test_a_request_before_the_lost_commit_is_not_sent_again(shop):
    with contextlib.closing(Service()) as service:

        def place() -> None:
            with httpx.Client(trust_env=False, verify=False) as client:
                sent.append(client.post(f"{service.url}/charges").status_code)
            shop.insert()

        sent = []
        left_in_doubt(shop, "lost_request", shop.tool(place))
    assert len(sent) == 1


def test_another_write_is_not_sent_unless_the_ledger_knows(shop, monkeypatch):
    def place(autocommit: bool) -> None:
        shop.insert(autocommit=autocommit)

    tool = shop.tool(place)
    tool(False)
    monkeypatch.setattr(Claim, "save_midway", lambda _: False)
    with pytest.raises(trueact.LedgerError):
        tool(True)
    assert (shop.count(), calls.find()) == (1, [])


@pytest.mark.parametrize("style", STYLES)
def test_after_a_lost_reply_the_tool_goes_on_and_gives_its_own_result(shop, style):
    source, insert = getattr(commits, style)(shop.url)
    shop.engines += [source] * isinstance(source, sqlalchemy.Engine)

    @verified(services.sql(source))
    async def place() -> str:
        await done(insert())
        await done(insert())
        return "Both placed."

    shop.relay.fault = "lost_reply"
    assert asyncio.run(place()) == "Both placed."
    assert (shop.relay.fault, shop.count(), calls.find()) == (None, 2, [])


def test_a_tool_seen_to_go_on_after_its_commit_is_not_called_done_by_that_alone(shop, monkeypatch):
    def place() -> None:
        shop.insert()
        shop.insert()

    tool = shop.tool(place, one_write=True)
    tool()
    shop.relay.fault = "lost_request"
    tool()
    assert shop.count() == 4
    monkeypatch.setattr(MarkedWrites, "recover", lambda _: False)  # The server was out of reach.
    left_in_doubt(shop, "lost_reply", tool)
    assert shop.count() == 5


def test_a_tool_that_fails_after_a_commit_that_it_saw_is_not_called_done(shop):
    def place() -> None:
        shop.insert()
        raise ValueError

    left_in_doubt(shop, None, shop.tool(place))


def test_a_call_from_before_the_policy_has_no_marker_to_miss(shop):
    left_in_doubt(shop, "lost_reply", shop.tool(is_ready=False, name="place"))
    left_in_doubt(shop, None, shop.tool(name="place"))
    assert shop.count() == 1


@pytest.mark.parametrize("loss", ["DROP TABLE", "TRUNCATE", "age"])
def test_a_marker_that_may_have_been_lost_proves_nothing(shop, monkeypatch, loss):
    lose = f"{loss} trueact_markers"
    if loss == "age":
        lose = "DELETE FROM trueact_markers WHERE id <> 'table'"
        monkeypatch.setattr(Claim, "age", lambda _: 29.5 * 86400)
    shop.relay.on_fault = lambda: shop.direct.execute(lose)
    left_in_doubt(shop, "lost_reply", shop.tool())
    assert shop.count() == 1


def test_a_table_dropped_between_calls_commits_nothing_unmarked(shop):
    tool = shop.tool("core")
    tool()
    shop.direct.execute("DROP TABLE trueact_markers")
    with contextlib.suppress(sqlalchemy.exc.DBAPIError):
        tool()
    assert (shop.count(), calls.find()) == (1, [])
    tool()
    assert shop.count("trueact_markers WHERE value = 'committed'") == 1


def test_old_markers_are_deleted(shop):
    shop.tool(name="old")()
    shop.direct.execute("UPDATE trueact_markers SET at = now() - interval '31 days'")
    shop.direct.execute("INSERT INTO trueact_markers VALUES ('a', 'b', now() - interval '29 days')")
    shop.tool(name="new")()
    assert shop.count("trueact_markers") == 3
    assert shop.count("trueact_markers WHERE id IN ('a', 'table')") == 2


def test_workers_that_start_together_share_one_table(shop):
    together = threading.Barrier(6)
    tools = [shop.tool(name=f"worker {n}") for n in range(together.parties)]
    with ThreadPoolExecutor(together.parties) as pool:
        list(pool.map(lambda tool: (together.wait(), tool()), tools))
    assert shop.count() == shop.count("trueact_markers WHERE value = 'committed'") == 6


def test_a_role_that_may_not_create_the_table_is_told_what_an_owner_must_run(shop):
    shop.direct.execute("CREATE USER ann PASSWORD 's3cr3t'; GRANT USAGE ON SCHEMA public TO ann")
    shop.direct.execute("GRANT ALL ON orders, orders_id_seq TO ann")
    shop.url = shop.url.replace("postgres@", "ann:s3cr3t@")
    tool = shop.tool()
    with pytest.raises(ConfigError, match="permission denied") as refused:
        tool()
    assert (shop.count(), calls.find()) == (0, [])
    shop.direct.execute(str(refused.value).partition("run: ")[2].replace("your_role", "ann"))
    shop.relay.fault = "lost_request"
    tool()
    assert shop.count() == 1


def test_a_database_that_is_down_leaves_no_doubt(shop):
    shop.url = f"postgresql://postgres@127.0.0.1:{servers.free_ports(1)[0]}/postgres"
    with pytest.raises(ConnectionRefusedError):
        shop.tool("asyncpg")()
    assert not calls.find()


def test_observing_leaves_the_database_alone(shop):
    shop.tool(mode="observe")()
    assert (shop.count(), shop.count("pg_tables WHERE tablename = 'trueact_markers'")) == (1, 0)


@pytest.mark.parametrize("fault", ["lost_reply", "lost_request:on=wire"])
@pytest.mark.parametrize(
    ("style", "is_ready"), [("core", True), ("session", True), ("aiosqlite", True), ("core", False)]
)
def test_sqlite(small_shop, style, fault, is_ready):
    tool = small_shop.tool(style, is_ready)
    ending = contextlib.nullcontext() if is_ready else pytest.raises(InDoubt)
    with trueact.chaos.inject(f"{fault}{',' if ':' in fault else ':'}times=1"), ending:
        tool()
    assert small_shop.count() == (is_ready or fault == "lost_reply")


def test_sqlite_on_a_connection_that_only_sqlalchemy_sees(small_shop, tmp_path):
    opener = lambda: sqlite3.Connection(tmp_path / "shop.db")  # noqa: E731
    engine = sqlalchemy.create_engine(small_shop.url, creator=opener, poolclass=sqlalchemy.NullPool)

    @verified(services.sql(engine))
    def place() -> None:
        with engine.begin() as connection:
            connection.exec_driver_sql(INSERT)

    with trueact.chaos.inject("lost_reply:times=1"):
        place()
    assert small_shop.count() == 1


@pytest.mark.parametrize("way", ["savepoint", "autocommit"])
def test_sqlite_may_commit_with_no_commit_and_the_ledger_hears_first(small_shop, way, monkeypatch):
    level = {"isolation_level": "AUTOCOMMIT"} if way == "autocommit" else {}
    engine = sqlalchemy.create_engine(small_shop.url, poolclass=sqlalchemy.NullPool, **level)
    counts = []

    @verified(services.sql(engine))
    def place() -> None:
        monkeypatch.setattr(Claim, "save_midway", lambda _: not counts.append(small_shop.count()))
        with orm.Session(engine) as session:
            with session.begin_nested() if way == "savepoint" else contextlib.nullcontext():
                session.execute(sqlalchemy.text(INSERT))
            counts.append(small_shop.count())

    place()
    assert counts == [0, 1]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (5, {}, "was given a int"),
        (orm.sessionmaker(), {}, "was given a sessionmaker"),
        ("postgresql+psycopg://ann:s3cr3t@host/shop", {}, "not like postgresql://"),
        (sqlalchemy.create_engine("sqlite://"), {}, "names a SQLite file"),
        (sqlalchemy.create_engine("mysql+pymysql://"), {}, "not mysql"),
        ("dbname=shop", {"schema": 'x"; DROP'}, "letters, digits"),
    ],
)
def test_bad_input(source, options, words):
    with pytest.raises(ConfigError, match=words) as refused:
        services.sql(source, **options)
    assert "s3cr3t" not in f"{refused.value} {refused.value.__context__}"
