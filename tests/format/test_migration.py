"""Leaving format 1: whole, through crashes, among other workers, and shutting out older ones."""

import itertools
import json
import multiprocessing
import os
import signal
import sqlite3
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest
import redis

import trueact
from tests.format.conftest import HERE, fill
from tests.format.test_format_1 import every_store, resumed
from tests.format.tools import charge_v1, greet_v1, service
from tests.ledger.stores import on, sql
from tests.support import servers
from tests.support.python import python
from trueact import LedgerError, calls, consensus
from trueact._ledger import format_1

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
fork = multiprocessing.get_context("fork")
APPLIED = "30e9b8636bd9c362afcf3525bccd6241"


def as_released():
    """Each call, read straight from the release's own JSON."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript((HERE / "format_1.sql").read_text())
        rows = [json.loads(data) for (data,) in database.execute("SELECT data FROM calls")]
    return {
        row["id"]: (
            *(row["tool"], row.get("state", "running"), row["key"], row.get("attempts", 0)),
            *(row.get("tenant"), row.get("run"), row.get("parent"), set(row.get("arguments", ()))),
            [(each["kind"], each["detail"]) for each in row.get("history", ())],
        )
        for row in rows
        if "key" in row
    }


def assert_whole():
    found = {
        each.id: (
            *(each.tool, each.state, each.key, each.attempts),
            *(each.tenant, each.run, each.parent, set(each.arguments)),
            [event[1:] for event in each.history],
        )
        for each in calls.find("all")
    }
    assert found == as_released()
    assert (len(found), len(calls.paused())) == (18, 1)
    assert len(consensus.find_reviews(include_resolved=True)) == 2


def in_processes(count, work):
    workers = [fork.Process(target=work, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    return [worker.exitcode for worker in workers]


@every_store
def test_every_call_keeps_its_reference_key_and_history(stored):
    assert_whole()


@every_store
@pytest.mark.parametrize("batches", [0, 1])
def test_a_worker_that_is_killed_leaves_the_rest_to_the_next(stored, batches, monkeypatch):
    monkeypatch.setattr(format_1, "BATCH", 3)
    convert, turns = format_1.convert, iter(range(batches))

    def convert_or_die(rows):
        if next(turns, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return convert(rows)

    def migrate():
        format_1.convert = convert_or_die
        calls.find()

    assert in_processes(2, migrate) == [-signal.SIGKILL] * 2
    assert_whole()


@every_store
def test_workers_that_start_together_send_one_call_once(stored, monkeypatch):
    monkeypatch.setattr(format_1, "BATCH", 2)
    together, sent = fork.Barrier(6), fork.Value("i")

    def work():
        together.wait()
        with resumed():
            greet_v1("new")
        with sent.get_lock():
            sent.value += len(service.requests)

    assert in_processes(6, work) == [0] * 6
    assert sent.value == 1
    assert len(calls.find("all")) == 19


@every_store
def test_a_slow_worker_does_not_overwrite_what_was_converted_and_changed(stored, monkeypatch):
    (doubted,) = [key for key, facts in as_released().items() if facts[1] == "in_doubt"]
    convert = format_1.convert

    def let_another_finish(rows):
        converted = convert(rows)
        monkeypatch.setattr(format_1, "convert", convert)
        code = f"import trueact; trueact.calls.resolve({doubted!r}, applied=True, reason='seen')"
        settings = {"TRUEACT_LEDGER": stored, "TRUEACT_NAMESPACE": "shop"}
        python("-c", code, env=os.environ | settings).check_returncode()
        return converted

    monkeypatch.setattr(format_1, "convert", let_another_finish)
    entry = calls.get(doubted)
    assert (entry.state, entry.history[-1][1]) == ("applied", "resolved")


@every_store
def test_a_damaged_record_stays_damaged_and_the_others_are_migrated(stored):
    if stored.startswith("sqlite"):
        with closing(sqlite3.connect(stored.removeprefix("sqlite:///"))) as database, database:
            database.execute("UPDATE calls SET data = '{' WHERE id = ?", [APPLIED])
    elif stored.startswith("postgres"):
        sql(stored, f"UPDATE trueact.calls SET data = '{{' WHERE id = '{APPLIED}'")
    else:
        with redis.from_url(stored) as client:
            client.hset("{trueact}:calls", f"data {APPLIED}", "{")
    assert len(calls.find()) == 6
    assert calls.get(APPLIED).state == "damaged"
    first, *others = calls.find("applied")
    assert (first.id, {each.state for each in others}) == (APPLIED, {"applied"})


class TestAnOlderWorker:
    """It has connected already. The statements are those that the release sends."""

    @on("sqlite")
    @pytest.mark.parametrize(
        "statement",
        [
            "SELECT data, version, updated_at FROM calls AS own WHERE id = 'a'",
            "INSERT INTO calls (version, updated_at, state, data, id)"
            " VALUES (1, 1, 'running', '{}', 'a') ON CONFLICT (id) DO NOTHING",
            "UPDATE calls SET version = 2, data = '{}' WHERE id = 'a' AND version = 1",
        ],
    )
    def test_on_sqlite(self, stored, statement):
        with closing(sqlite3.connect(stored.removeprefix("sqlite:///"))) as older:
            older.execute("PRAGMA journal_mode = WAL")
            calls.find()
            with pytest.raises(sqlite3.OperationalError, match=r"has format 2\. Upgrade Trueact"):
                older.execute(statement)
            assert older.execute("PRAGMA user_version").fetchone() == (2,)

    @on("postgres")
    def test_on_postgres(self, stored):
        """It reads the format again after any error."""
        claim = "SELECT * FROM trueact.write('a', 0, '', 'running', NULL, NULL, '{}', '[]', '[]')"
        with psycopg.connect(stored, autocommit=True) as older:
            calls.find()
            for statement in (claim, "SELECT data, version, updated_at FROM trueact.calls"):
                with pytest.raises(psycopg.ProgrammingError):
                    older.execute(statement)
            assert older.execute("SELECT max(version) FROM trueact.format").fetchone() == (2,)

    @on("valkey")
    def test_on_redis(self, stored):
        """Each of its scripts begins by reading the format."""
        calls.find()
        with redis.from_url(stored) as older:
            assert older.hget("{trueact}:calls", "format") == b"2"
            assert list(older.hscan_iter("{trueact}:calls", "data *")) == []


@on("postgres")
def test_a_role_that_may_not_migrate_is_told_who_can_and_keeps_its_rights(stored):
    sql(
        stored,
        "CREATE ROLE worker LOGIN PASSWORD 'secret'; GRANT USAGE ON SCHEMA trueact TO worker",
    )
    sql(stored, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA trueact TO worker")
    as_worker = stored.replace("postgres@", "worker:secret@")
    trueact.configure(ledger=as_worker)
    with resumed(), pytest.raises(LedgerError, match="once as the owner of its tables"):
        charge_v1("new")
    trueact.configure(ledger=stored)
    calls.find()
    trueact.configure(ledger=as_worker)
    with resumed():
        charge_v1("new")
    assert len(service.requests) == 1


@on("sqlite")
def test_a_migrated_file_has_the_columns_and_indexes_of_a_new_one(stored, tmp_path):
    def shape(url):
        trueact.configure(ledger=url)
        calls.find()
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            names = database.execute(
                "SELECT name FROM sqlite_master WHERE type != 'view' AND sql > ''"
            )
            return sorted(names), database.execute("PRAGMA table_info(records)").fetchall()

    assert shape(stored) == shape(f"sqlite:///{tmp_path}/new.db")


@pytest.mark.parametrize("store", ["valkey", "postgres"])
def test_a_server_that_restarts_between_two_batches_loses_no_record(store, monkeypatch):
    with ExitStack() as stack:
        server = stack.enter_context(getattr(servers, store)())
        url = server.url
        if store == "postgres":  # A pooler hides the restart, which loses what was not synced.
            sql(url, "ALTER SYSTEM SET wal_writer_delay = '10s'")
            sql(url, "SELECT pg_reload_conf()")
            url = stack.enter_context(servers.pgbouncer(server)).url
        else:  # As in a real ledger, which is too large to be scanned in one step.
            with redis.from_url(url) as client:
                client.config_set("hash-max-listpack-entries", 0)
        fill(server.url)
        trueact.configure(ledger=url)
        monkeypatch.setattr(format_1, "BATCH", 3)
        convert, turns = format_1.convert, itertools.count()

        def convert_after_a_restart(rows):
            if next(turns) == 3:
                server.kill()
                server.start()
            return convert(rows)

        monkeypatch.setattr(format_1, "convert", convert_after_a_restart)
        with suppress(LedgerError):  # The client may notice, and then the next caller carries on.
            calls.find()
        assert_whole()


@on("postgres")
def test_a_database_that_publishes_its_tables_is_migrated(stored):
    sql(stored, "CREATE PUBLICATION everything FOR ALL TABLES")
    try:
        assert_whole()
    finally:
        sql(stored, "DROP PUBLICATION everything")
