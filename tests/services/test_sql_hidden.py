"""Writes that a statement's words and its count of rows do not show. The table counts them."""

import asyncio
import contextlib
import sqlite3

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from tests.support import servers
from trueact import InDoubt, services, verified

SCHEMA = """
DROP SCHEMA public CASCADE; CREATE SCHEMA public;
CREATE TABLE orders (name text);
CREATE FUNCTION place() RETURNS int AS $$INSERT INTO orders VALUES ('A') RETURNING 1$$ LANGUAGE sql;
CREATE FUNCTION divert() RETURNS trigger AS $$BEGIN PERFORM place(); RETURN NULL; END$$
    LANGUAGE plpgsql;
CREATE TABLE inbox (name text);
CREATE TRIGGER divert BEFORE INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION divert();
CREATE VIEW names AS SELECT lower(name) FROM orders;
"""
VIEWS = 'CREATE VIEW ordering AS SELECT place(); CREATE VIEW "Next Order" AS TABLE ordering'
THROUGH_A_TRIGGER = "INSERT INTO inbox VALUES ('A')"


@pytest.fixture(scope="module")
def url():
    with servers.postgres("fsync=off") as server:
        yield server.url


@pytest.fixture
def direct(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(SCHEMA)
        yield connection


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr("trueact._runtime.runtimes.Runtime.jitter", lambda _: -1.0)


def runs_and_orders(direct, source, work):
    """The tool times out after its first go at the work."""
    runs = []

    @verified(services.sql(source, one_write=True))
    def place() -> None:
        runs.append(work())
        if len(runs) == 1:
            raise TimeoutError

    with contextlib.suppress(InDoubt):
        place()
    return len(runs), direct.execute("SELECT count(*) FROM orders").fetchone()[0]


@pytest.mark.parametrize("way", ["commit", "autocommit", "asyncpg"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (THROUGH_A_TRIGGER, (1, 1)),
        ("SELECT * FROM ORDERING", (1, 1)),
        ('TABLE public."Next Order"', (1, 1)),
        ("SELECT * FROM names", (2, 0)),
    ],
)
def test_it_is_not_sent_again(url, direct, way, text, expected):
    direct.execute(VIEWS)
    engine = create_async_engine(
        url.replace("postgresql:", "postgresql+asyncpg:"), poolclass=sqlalchemy.NullPool
    )

    async def through_sqlalchemy():
        async with engine.begin() as connection:
            await connection.exec_driver_sql(text)

    def work():
        if way == "asyncpg":
            return asyncio.run(through_sqlalchemy())
        with psycopg.connect(url, autocommit=way == "autocommit") as connection:
            return connection.execute(text)

    assert runs_and_orders(direct, engine if way == "asyncpg" else url, work) == expected


def test_nor_through_a_view_that_is_newer_than_what_was_known(url, direct):
    def work():
        with psycopg.connect(url) as connection:
            connection.execute("CREATE OR REPLACE VIEW ordering AS SELECT place()")
            connection.execute("SELECT * FROM ordering")

    assert runs_and_orders(direct, url, work) == (1, 1)


@pytest.mark.parametrize("is_watched", [True, False])
def test_nor_through_a_trigger_of_sqlites(tmp_path, is_watched):
    path = tmp_path / "shop.db"
    engine = sqlalchemy.create_engine(
        f"sqlite:///{path}",
        creator=lambda: (sqlite3.connect if is_watched else sqlite3.Connection)(path),
        poolclass=sqlalchemy.NullPool,
    )

    def work():
        with engine.begin() as connection:
            connection.exec_driver_sql(THROUGH_A_TRIGGER)

    with contextlib.closing(sqlite3.connect(path)) as direct:
        direct.executescript(
            "CREATE TABLE orders (name); CREATE VIEW inbox AS SELECT name FROM orders;"
            "CREATE TRIGGER divert INSTEAD OF INSERT ON inbox"
            " BEGIN INSERT INTO orders VALUES ('A'); END"
        )
        assert runs_and_orders(direct, engine, work) == (1, 1)
