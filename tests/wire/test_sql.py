"""Commits on PostgreSQL and SQLite, by each driver. The rows of a table count the orders."""

import contextlib
import gc
import sqlite3
import types

import aiosqlite
import psycopg
import pytest
import sqlalchemy
from psycopg import sql
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import trueact
from tests.support import servers
from tests.wire import cutting
from tests.wire.cutting import (
    Relay,
    careless,
    chaotic,
    check_cell,
    check_healthy,
    done,
    endings,
    entered,
    loops,
    once,
    returns_text,
)

INSERT = "INSERT INTO orders (name) VALUES ('order-1')"
TAKEN = "INSERT INTO users VALUES ('ann')"
# Ways to an order that count no row.
SQLITE_DETOURS = f"""
    CREATE VIEW desk AS SELECT name FROM orders;
    CREATE TRIGGER desk INSTEAD OF INSERT ON desk BEGIN {INSERT}; END;
    CREATE TABLE inbox (name);
    CREATE TRIGGER inbox BEFORE INSERT ON inbox BEGIN {INSERT}; SELECT RAISE(IGNORE); END
"""
DETOURS = f"""
    CREATE FUNCTION divert() RETURNS trigger LANGUAGE plpgsql
        AS $$BEGIN {INSERT}; RETURN NULL; END$$;
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RETURN NEW; END$$;
    CREATE FUNCTION price() RETURNS int LANGUAGE plpgsql AS $$BEGIN RETURN 5; END$$;
    CREATE VIEW desk AS SELECT name FROM orders;
    CREATE TRIGGER desk INSTEAD OF INSERT ON desk FOR EACH ROW EXECUTE FUNCTION divert();
    CREATE TABLE inbox (name text);
    CREATE TRIGGER inbox BEFORE INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION divert();
    CREATE TABLE "Till Roll" (name text);
    CREATE TRIGGER till AFTER DELETE ON "Till Roll" EXECUTE FUNCTION divert();
    CREATE TABLE slips (name text);
    CREATE RULE slips AS ON DELETE TO slips DO INSTEAD {INSERT};
    CREATE TRIGGER stamp BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION stamp()
"""
BLOCKING = ["psycopg", "sqlalchemy psycopg", "sqlite3", "sqlalchemy sqlite", "sqlalchemy unwatched"]
ASYNC = [
    "async psycopg",
    "async sqlalchemy asyncpg",
    "async aiosqlite",
    "async sqlalchemy aiosqlite",
]
REMOTE = ["psycopg", "async psycopg", "sqlalchemy psycopg", "async sqlalchemy asyncpg"]


def on(*drivers):
    return pytest.mark.parametrize("db", drivers, indirect=True)


everywhere = on(*BLOCKING, *ASYNC)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]


class Database:
    def __init__(self, driver, direct, relay):
        self.driver, self.direct, self.relay = driver, direct, relay
        self.is_async, self.has_engine = driver.startswith("async"), "sqlalchemy" in driver

    def effects(self):
        return self.direct.execute("SELECT count(*) FROM orders").fetchone()[0]

    def engine(self, **options):
        create = create_async_engine if self.is_async else sqlalchemy.create_engine
        return create(self.url(), poolclass=sqlalchemy.NullPool, **self.options(), **options)

    @contextlib.asynccontextmanager
    async def connected(self, autocommit=False):
        """A connection, and a function that runs SQL on it."""
        if self.has_engine:
            options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
            async with entered(self.engine(**options).connect()) as connection:
                yield connection, lambda text: done(connection.exec_driver_sql(text))
            return
        connection = await done(self.connect(autocommit))
        try:
            yield connection, lambda text: done(connection.execute(text))
        finally:
            await done(connection.close())

    def job(self, *statements, end="commit", autocommit=False):
        """Statements that start with "?" may fail."""

        async def send():
            async with self.connected(autocommit) as (connection, execute):
                for text in statements:
                    with contextlib.suppress(*[Exception] * text.startswith("?")):
                        await execute(text.lstrip("?"))
                if end:
                    await done(getattr(connection, end)())

        return send


class Postgres(Database):
    def url(self):
        return f"postgresql+{self.driver.split()[-1]}://postgres@127.0.0.1:{self.relay.port}"

    def options(self):
        return {"connect_args": {"ssl": False}} if "asyncpg" in self.driver else {}

    def connect(self, autocommit=False):
        connect = psycopg.AsyncConnection.connect if self.is_async else psycopg.connect
        return connect(self.url().replace("+psycopg", ""), autocommit=autocommit)

    def lose_reply(self, marker=b"COMMIT"):
        self.relay.cut_after(marker, self.effects)

    def reject(self, is_on):
        change = "ADD CONSTRAINT shut CHECK (false)" if is_on else "DROP CONSTRAINT IF EXISTS shut"
        self.direct.execute(f"ALTER TABLE orders {change}")


class Sqlite(Database):
    """Its folder is missing until its "relay" is opened."""

    def __init__(self, driver, folder):
        self.path = folder / "link" / "shop.db"
        link = self.path.parent
        relay = types.SimpleNamespace(open=lambda: link.exists() or link.symlink_to(folder))
        super().__init__(driver, sqlite3.Connection(folder / "shop.db"), relay)
        self.direct.executescript(
            "PRAGMA synchronous = OFF; CREATE TABLE orders (id INTEGER PRIMARY KEY, name TEXT);"
            f" CREATE TABLE users (name TEXT UNIQUE); {TAKEN}; {SQLITE_DETOURS}"
        )

    def url(self):
        return f"sqlite{'+aiosqlite' * self.is_async}:///{self.path}"

    def options(self):
        """`sqlite3.Connection` itself stands for any driver that nothing watches."""
        is_unwatched = "unwatched" in self.driver
        return {"creator": lambda: sqlite3.Connection(self.path)} if is_unwatched else {}

    def connect(self, autocommit=False, **options):
        package = aiosqlite if self.is_async else sqlite3
        return package.connect(self.path, isolation_level=None if autocommit else "", **options)

    def reject(self, is_on):
        shut = "CREATE TRIGGER shut BEFORE INSERT ON orders BEGIN SELECT RAISE(ABORT, 'no'); END"
        self.direct.execute(shut if is_on else "DROP TRIGGER IF EXISTS shut")


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres("fsync=off") as server, psycopg.connect(server.url) as direct:
        direct.autocommit = True
        direct.execute(
            "CREATE TABLE orders (id serial PRIMARY KEY, name text);"
            f" CREATE TABLE users (name text UNIQUE); {TAKEN};"
            f" CREATE FUNCTION place() RETURNS void LANGUAGE sql AS $${INSERT}$$; {DETOURS}"
        )
        yield server, direct


@pytest.fixture
def db(request, tmp_path):
    trueact.verified(name="any")(lambda: None)  # Protecting a write installs the watchers.
    if request.param in REMOTE:
        server, direct = request.getfixturevalue("postgres")
        direct.execute("DELETE FROM orders")
        with Relay(server.port) as relay:
            yield Postgres(request.param, direct, relay)
    else:
        database = Sqlite(request.param, tmp_path)
        with contextlib.closing(database.direct):
            yield database


@pytest.fixture
def up(db):
    db.relay.open()
    return db


@on("psycopg", "async sqlalchemy asyncpg")
@careless
def test_one_order(db, style, fault, setup):
    check_cell(db, db.job(INSERT), db.is_async, style, fault, setup)


@on("sqlite3")
@careless
def test_one_order_in_sqlite(db, style, fault, setup):
    db.lose_reply = lambda: None  # There is no wire to cut, so chaos fails the commit's sync.
    is_lost = fault == "lost_reply"
    with trueact.chaos.inject("lost_reply:times=1") if is_lost else contextlib.nullcontext():
        check_cell(db, db.job(INSERT), False, style, fault, setup)


@everywhere
@pytest.mark.parametrize("fault", ["refused", "rejected"])
def test_a_swallowed_failure_by_any_driver(db, fault):
    check_cell(db, db.job(INSERT), db.is_async, returns_text, fault, "bare")


@on(*REMOTE)
def test_unwatched_it_goes_wrong(db):
    cutting.check_control(db, db.job(INSERT), db.is_async)


@on("sqlite3")
def test_unwatched_sqlite_goes_wrong(db):
    story = once(lambda: returns_text(db.job(INSERT)), watch=False)
    assert (db.effects(), story.outcome) == (0, "success")


@everywhere
@chaotic
@pytest.mark.parametrize("autocommit", [False, True])
def test_chaos(db, fault, autocommit):
    driver = psycopg if db.driver in REMOTE else sqlite3
    lost = sqlalchemy.exc.OperationalError if db.has_engine else driver.OperationalError
    cutting.check_chaos(db, db.job(INSERT, autocommit=autocommit), db.is_async, fault, lost)


@on("sqlalchemy psycopg", "async sqlalchemy asyncpg")
@pytest.mark.parametrize("count", [1, 3])
def test_the_orm(up, count):
    async def send():
        session = (AsyncSession if up.is_async else orm.Session)(up.engine())
        async with entered(session), entered(session.begin()):
            session.add_all([Order(name="order-1") for _ in range(count)])

    up.lose_reply()
    assert cutting.insist(lambda: loops(send), up.is_async).in_doubt
    assert up.effects() == count


async def with_connection(connection):
    async with entered(connection):
        await done(connection.execute(sql.SQL(INSERT)))


async def in_a_block(connection):
    async with entered(connection.transaction()), entered(connection.transaction()):
        await done(connection.execute(INSERT.encode()))


async def many(connection):
    async with entered(connection.transaction()):
        await done(connection.cursor().executemany(INSERT, [()]))


async def copied(connection):
    async with entered(connection.cursor().copy("COPY orders (name) FROM STDIN")) as copy:
        await done(copy.write_row(["order-1"]))


async def in_a_pipeline(connection):
    async with entered(connection.pipeline()):
        await done(connection.execute(INSERT))


async def in_a_pipeline_s_block(connection):
    async with entered(connection.pipeline()), entered(connection.transaction()):
        await done(connection.execute(INSERT))


@on("psycopg", "async psycopg")
@pytest.mark.parametrize(
    ("use", "autocommit", "marker"),
    [
        (with_connection, False, b"COMMIT"),
        (with_connection, True, b"INSERT"),
        (in_a_block, True, b"COMMIT"),
        (many, False, b"COMMIT"),
        (copied, True, b"order-1"),
        (in_a_pipeline, True, b"INSERT"),
        (in_a_pipeline_s_block, False, b"COMMIT"),
        (lambda connection: connection.cursor().executemany(INSERT, [()]), True, b"INSERT"),
        (lambda connection: connection.execute("SELECT place()"), True, b"place"),
        (lambda connection: connection.execute(f"{INSERT}; COMMIT"), False, b"COMMIT"),
    ],
)
def test_every_way_that_psycopg_commits(up, use, autocommit, marker):
    async def send():
        async with up.connected(autocommit) as (connection, _):
            await done(use(connection))

    assert endings(send, up.is_async) == ["landed"]
    up.direct.execute("DELETE FROM orders")
    up.lose_reply(marker)
    assert once(lambda: loops(send), up.is_async).in_doubt
    assert up.effects() == 1


@on(*REMOTE)
def test_a_connection_lost_before_the_commit_wrote_nothing(up):
    up.relay.cut_after(b"INSERT")
    assert cutting.insist(lambda: returns_text(up.job(INSERT)), up.is_async).is_done
    assert up.effects() == 1


@on(*REMOTE)
def test_committing_a_failed_transaction_writes_nothing(up):
    story = once(lambda: cutting.raises(up.job(INSERT, "?SELECT 1 / 0")), up.is_async)
    assert (up.effects(), story.outcome != "success") == (0, True)


@on("async sqlalchemy asyncpg")
def test_an_error_in_the_driver_does_not_end_the_transaction(up):
    async def send():
        async with up.engine().begin() as connection:
            await connection.exec_driver_sql(INSERT)
            with pytest.raises(sqlalchemy.exc.DBAPIError):
                await connection.exec_driver_sql("SELECT $1::int", ("text",))

    assert (endings(send, True), up.effects()) == (["landed"], 1)


@everywhere
def test_one_commit_is_listed_once_and_without_its_sql(up):
    (listed,) = cutting.fates(up.job(INSERT, INSERT), up.is_async)
    assert listed.startswith("COMMIT ")
    assert listed.endswith(": landed")
    assert "order" not in listed


@everywhere
def test_what_changes_no_row_is_no_write(up):
    statements = (
        "CREATE TABLE IF NOT EXISTS users (name text)",
        "SELECT count(*) FROM orders WHERE name = '; DELETE FROM orders'",
        "WITH x AS (SELECT 1) SELECT * FROM x",
        "/* none */ UPDATE orders SET name = 'x' WHERE id < 0",
        f"{TAKEN} ON CONFLICT DO NOTHING",
    )
    for autocommit in (False, True):
        assert endings(up.job(*statements, autocommit=autocommit), up.is_async) == []


def check_is_not_run_again(db, text, autocommit):
    async def send():
        await db.job(text, autocommit=autocommit)()
        raise ValueError("no receipt")

    before = db.effects()
    story = cutting.insist(send, db.is_async)
    assert (db.effects() - before, story.in_doubt) == (1, True), text


@everywhere
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_write_that_counts_no_row_is_still_one(up, autocommit):
    for text in ("INSERT INTO desk VALUES ('a')", "insert into INBOX values ('a')"):
        check_is_not_run_again(up, text, autocommit)


@on(*REMOTE)
@pytest.mark.parametrize("autocommit", [False, True])
def test_postgres_has_more_such_ways(up, autocommit):
    for text in (
        'DELETE FROM "Till Roll"',
        "DELETE FROM slips",
        "DELETE FROM ONLY public.slips",
        f"WITH made AS ({INSERT} RETURNING id) SELECT id FROM made WHERE false",
        f"WITH made AS ({INSERT} RETURNING id) SELECT count(*) FROM made",
        f"EXPLAIN ANALYZE {INSERT}",
    ):
        check_is_not_run_again(up, text, autocommit)


@on(*REMOTE)
def test_what_only_might_have_written_is_no_write(up):
    might = "SELECT price() FROM users", "DELETE FROM desk", "DELETE FROM inbox"
    locked = "SELECT name FROM users FOR UPDATE", "UPDATE users SET name = 'x' WHERE false"
    for statements in (might, locked):
        assert endings(up.job(*statements), up.is_async) == []
    alone = might[0], locked[1], "DELETE FROM users AS desk WHERE false"
    assert endings(up.job(*alone, autocommit=True), up.is_async) == []


@on(*REMOTE)
def test_a_server_that_cannot_be_asked_keeps_its_transaction(up, monkeypatch):
    monkeypatch.setattr("trueact._wire.sql_text._MAY_HAVE_WRITTEN", "SELECT no_such_function()")
    for autocommit in (False, True):
        check_healthy(up.job("DELETE FROM inbox", INSERT, autocommit=autocommit), up.is_async)
    assert up.effects() == 2


@everywhere
@pytest.mark.parametrize(
    ("statements", "end", "effects"),
    [
        pytest.param([INSERT], "rollback", 0, id="a dry run"),
        pytest.param([INSERT, f"?{TAKEN}"], "rollback", 0, id="it exists already"),
        pytest.param([INSERT, "SAVEPOINT a", "?INSERT oops", "ROLLBACK TO a"], "commit", 1),
    ],
)
def test_healthy_tools(up, statements, end, effects):
    check_healthy(up.job(*statements, end=end), up.is_async)
    assert up.effects() == effects


@everywhere
def test_a_savepoint_that_was_undone_leaves_nothing(up):
    send = up.job("DELETE FROM orders", "SAVEPOINT a", INSERT, "ROLLBACK TO SAVEPOINT a")
    assert endings(send, up.is_async) == ["rejected"]


@everywhere
def test_a_rollback_after_the_tool_s_own_error_is_a_failure(up):
    async def send():
        async with up.connected() as (_, execute):
            await execute(INSERT)
            raise KeyError("price")

    assert once(lambda: returns_text(send), up.is_async).outcome != "success"
    assert not trueact.calls.find()


@on("psycopg", "sqlite3", "sqlalchemy unwatched")
def test_the_commit_may_be_left_to_the_caller(up):
    connection = up.engine().connect() if up.has_engine else up.connect()
    execute = connection.exec_driver_sql if up.has_engine else connection.execute

    async def send():
        execute("SAVEPOINT a")
        with contextlib.suppress(Exception):
            execute("INSERT INTO orders (no_such_column) VALUES (1)")
        execute("ROLLBACK TO a")
        execute(INSERT)

    with contextlib.closing(connection):
        check_healthy(send)
        assert up.effects() == 0
        connection.commit()
    assert up.effects() == 1


@on("psycopg")
def test_the_ledger_on_the_same_server_is_not_seen(db, postgres):
    trueact.configure(ledger=postgres[0].url)
    check_cell(db, db.job(INSERT), False, returns_text, "rejected", "bare")


@on("sqlite3")
class TestSqlite:
    def test_a_busy_commit_keeps_its_rows_so_it_is_not_run_again(self, up):
        async def send():
            shared.execute(INSERT)
            shared.commit()

        with contextlib.closing(up.connect(timeout=0)) as shared:
            up.direct.execute("BEGIN").execute("SELECT * FROM orders").fetchall()
            options = cutting.checked_by(lambda: 0)
            cutting.insist(lambda: cutting.raises(send), mend=up.direct.rollback, **options)
            shared.commit()
        assert up.effects() == 1

    def test_a_busy_commit_may_be_tried_again(self, up):
        async def send():
            shared.execute(INSERT)
            with pytest.raises(sqlite3.OperationalError):
                shared.commit()
            up.direct.rollback()
            shared.commit()

        with contextlib.closing(up.connect(timeout=0)) as shared:
            up.direct.execute("BEGIN").execute("SELECT * FROM orders").fetchall()
            check_healthy(send)
        assert up.effects() == 1

    def test_a_forgotten_connection_lets_go_of_its_lock(self, up):
        async def send():
            up.connect().execute(INSERT)
            gc.collect()  # It is in a cycle with its own statement cache.
            with contextlib.closing(up.connect(timeout=0)) as connection, connection:
                connection.execute(INSERT)

        check_healthy(send)

    @pytest.mark.parametrize(
        "use",
        [
            lambda connection: connection.executescript(f"BEGIN; {INSERT}; COMMIT;"),
            lambda connection: connection.executescript(f"{INSERT}; oops;"),
            lambda connection: connection.execute(INSERT).executescript("SELECT 1"),
            lambda connection: connection.cursor().executemany(INSERT, [()]),
            lambda connection: connection.execute(f"{INSERT} RETURNING id").fetchall(),
            lambda connection: (
                connection.execute("SAVEPOINT a").execute(INSERT).execute("RELEASE a")
            ),
        ],
    )
    def test_every_way_to_commit(self, up, use):
        async def send():
            with contextlib.closing(up.connect()) as connection, connection:
                use(connection)

        assert (endings(send), up.effects()) == (["landed"], 1)

    def test_a_user_s_own_classes(self, up):
        class Rows(sqlite3.Cursor):
            def execute(self, query):
                return super().execute(query.replace("?", "'order-1'"))

        class Own(sqlite3.Connection):
            def cursor(self):
                return super().cursor(factory=Rows)

        async def send():
            with contextlib.closing(up.connect(factory=Own)) as connection, connection:
                assert isinstance(connection, Own)
                connection.cursor().execute("INSERT INTO orders (name) VALUES (?)")
            connection.close()

        assert (endings(send), up.effects()) == (["landed"], 1)

    def test_a_scratch_database_is_no_write(self, up):
        async def send():
            with contextlib.closing(sqlite3.connect(":memory:")) as connection, connection:
                connection.execute("CREATE TABLE t (x)").execute("INSERT INTO t VALUES (1)")

        assert endings(send) == []

    def test_a_checkpointer_is_not_seen(self, up):
        from langgraph.checkpoint.base import empty_checkpoint
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async def save():
            async with AsyncSqliteSaver.from_conn_string(str(up.path)) as saver:
                config = {"configurable": {"thread_id": "1", "checkpoint_ns": ""}}
                await saver.aput(config, empty_checkpoint(), {}, {})

        assert endings(save, is_async=True) == []
        assert up.direct.execute("SELECT count(*) FROM checkpoints").fetchone() == (1,)

    @pytest.mark.parametrize("is_first", [True, False])
    def test_beside_opentelemetry_and_an_early_import(self, up, is_first):
        up.reject(True)
        cutting.in_a_new_process(f"""
            import gc, sqlite3, trueact
            from sqlite3 import connect
            from opentelemetry.instrumentation.sqlite3 import SQLite3Instrumentor
            if {is_first}:
                SQLite3Instrumentor().instrument()

            @trueact.verified
            def place(early):
                connection = (connect if early else sqlite3.connect)("{up.path}")
                try:
                    connection.cursor().execute("{INSERT}")
                except sqlite3.IntegrityError:
                    connection.rollback()
                    return "Sorry"

            if not {is_first}:
                SQLite3Instrumentor().instrument()
            for then in (SQLite3Instrumentor().uninstrument, gc.collect):
                for early in (True, False):
                    with trueact.run() as run:
                        place(early)
                    assert run.outcome != "success"
                then()
            # All that are left are the ledger's, which are plain.
            kinds = set(map(type, gc.get_objects()))
            assert not any(sqlite3.Connection in kind.__mro__[1:] for kind in kinds)
            assert sqlite3.Connection in kinds
        """)


@on("sqlite3")
def test_a_replace_after_a_with_is_a_write(up):
    send = up.job("WITH x AS (SELECT 'a' AS name) REPLACE INTO orders (name) SELECT name FROM x")
    assert (endings(send, up.is_async), up.effects()) == (["landed"], 1)
