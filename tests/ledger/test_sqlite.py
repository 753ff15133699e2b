"""The SQLite file: who may read it, what it refuses, and what happens when it fails."""

import asyncio
import errno
import gc
import itertools
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

import trueact
from tests.ledger import shop
from tests.ledger.workers import turnstile
from tests.support.bank import Bank, stored
from tests.support.flavours import eventually, in_background
from trueact import LedgerError, ResultLost, Retry
from trueact._core import application
from trueact._ledger import sqlite, sqlite_file
from trueact._ledger.record import Record, State
from trueact._ledger.sqlite import SQLiteLedger
from trueact._ledger.urls import current_ledger
from trueact._runtime import runtimes

pytestmark = pytest.mark.usefixtures("run")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite, "_LOCK_TIMEOUT", 0.05)


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def connection(ledger):
    ledger.read("a")
    return ledger._database


@pytest.fixture
def syncs(monkeypatch):
    """Functions to run at each sync of the log, before it."""
    hooks, real = [], sqlite_file.sync

    def sync(descriptor):
        for hook in hooks[:]:
            hook()
        real(descriptor)

    monkeypatch.setattr(sqlite_file, "sync", sync)
    return hooks


class TestTheFile:
    @pytest.fixture
    def default_folder(self, tmp_path, monkeypatch):
        monkeypatch.delenv("TRUEACT_LEDGER")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(application, "noted", application.Application(tmp_path))
        return tmp_path / ".trueact"

    def test_only_its_owner_can_read_it(self, flavour, default_folder):
        umask = os.umask(0)
        try:
            Bank().tool(flavour)("a")
        finally:
            os.umask(umask)
        files = [default_folder, *default_folder.glob("ledger.db*")]
        assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in files} == {
            ".trueact": 0o700,
            **{f"ledger.db{suffix}": 0o600 for suffix in ("", "-lock", "-wal", "-shm")},
        }

    @pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
    def test_the_default_folder_ignores_itself(self, flavour, default_folder, tmp_path):
        Bank().tool(flavour)("a")
        (tmp_path / "app.py").touch()
        subprocess.run(["git", "init", "--quiet"], check=True)
        status = subprocess.check_output(["git", "status", "--porcelain"], text=True)
        assert status == "?? app.py\n"

    def test_a_folder_of_the_users_is_not_ignored(self, flavour, tmp_path):
        Bank().tool(flavour)("a")
        assert not (tmp_path / ".gitignore").exists()

    def test_changing_directory_does_not_change_the_ledger(self, flavour, default_folder):
        bank = Bank()
        charge = bank.tool(flavour)
        charge("a")
        os.chdir(default_folder)
        current_ledger().close()
        charge("a")
        assert len(bank.charges) == 1

    @pytest.mark.parametrize(
        ("script", "message"),
        [
            ("CREATE TABLE customers (name)", "other program's database"),
            ("PRAGMA application_id = 7", "other program's database"),
            ("PRAGMA user_version = 1", "other program's database"),
            ("PRAGMA application_id = 0x54525545; PRAGMA user_version = 3", "Upgrade Trueact"),
            (None, "not a database"),
        ],
    )
    def test_what_is_not_its_own_is_left_untouched(self, flavour, path, script, message):
        if script:
            execute(path, script)
        else:
            path.write_text("notes\n" * 100)
        content, bank = path.read_bytes(), Bank()
        with pytest.raises(LedgerError, match=message):
            bank.tool(flavour)("a")
        assert (bank.requests, path.read_bytes()) == ([], content)

    def test_a_damaged_record_is_not_taken_for_a_missing_one(self, flavour, path):
        bank = Bank()
        charge = bank.tool(flavour)
        charge("a")
        execute(path, "UPDATE records SET intent = substr(intent, 1, 20)")
        with pytest.raises(LedgerError, match="damaged"):
            charge("a")
        assert len(bank.charges) == 1

    def test_an_old_library_is_refused(self, flavour, path, monkeypatch):
        monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 24, 0))
        bank = Bank()
        with pytest.raises(LedgerError, match=r"needs 3\.25\.0 or later"):
            bank.tool(flavour)("a")
        assert (bank.requests, path.exists()) == ([], False)

    def test_leases_are_renewed_in_one_transaction(self, path):
        with closing(SQLiteLedger(path)) as ledger:
            for name in "abc":
                ledger.write(record(name), durable=False)
            records, statements = [ledger.read(name).record for name in "abc"], []
            moved_on = ledger.write(records[1], durable=False).version
            ledger.delete(records[2])
            ledger._database.set_trace_callback(statements.append)
            _, (renewed, found, missing) = ledger.renew(records)
            assert (statements[0], statements.count("COMMIT")) == ("BEGIN IMMEDIATE", 1)
            assert (found.version, missing) == (moved_on, None)
            assert renewed == ledger.read("a").record.version > records[0].version

    def test_claims_do_not_go_to_a_deleted_file(self, workers, tmp_path, caplog):
        shop.call(order="earlier")
        for file in tmp_path.glob("ledger.db*"):
            file.unlink()
        receipt = shop.call()
        assert workers.start(shop.call).answer() == receipt
        assert shop.effects() == ["earlier", "a"]
        assert "trueact.ledger_replaced" in caplog.text

    def test_a_call_during_which_the_file_is_deleted_stays_in_doubt(self, tmp_path):
        effects = []

        @trueact.verified(key="order")
        def pay(order):
            effects.append(order)
            for file in tmp_path.glob("ledger.db*"):
                file.unlink()
            raise TimeoutError

        for _ in range(2):
            with pytest.raises(trueact.InDoubt):
                pay("a")
        assert effects == ["a"]

    def test_a_call_is_an_insert_a_sync_the_send_and_an_update(self, flavour, syncs, monkeypatch):
        monkeypatch.setattr("trueact._ledger.expiry.sweep_all", lambda *_: None)
        happened = []

        @flavour.verified(postcondition=lambda: bool(trueact.current().key))
        def charge(order):
            happened.append("SEND")

        database = connection(current_ledger())
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        database.set_trace_callback(happened.append)
        syncs.append(lambda: happened.append("SYNC"))
        charge("order-7")
        assert [each.split()[0] for each in happened] == ["INSERT", "SYNC", "SEND", "UPDATE"]
        assert ["order-7" in each for each in happened] == [True, False, False, False]

    def test_a_replay_of_the_latest_call_is_one_statement(self, flavour):
        bank, statements = Bank(), []
        charge = bank.tool(flavour, postcondition=lambda: True)
        receipts = [charge("a"), charge("b")]
        database = connection(current_ledger())
        database.set_trace_callback(statements.append)
        assert charge("b") == receipts[1]
        assert len([each for each in statements if "expires_at <=" not in each]) == 1

    def test_open_calls_and_holders_are_found_without_reading_finished_ones(self, path):
        with closing(SQLiteLedger(path)) as ledger:
            for n in range(300):
                ledger.write(
                    record(str(n), state=State.APPLIED, conversation_hash="l"), durable=False
                )
            ledger._database.set_progress_handler(lambda: True, 300)  # Stops a longer statement.
            assert ledger.write(
                record("a", conversation_hash="l"), durable=False, unless_held="xy"
            ).stored
            assert ledger.read("a").quiet_since == ledger.recent("l", 2).records[1].updated_at
            assert [each.id for each in ledger.scan("", [State.RUNNING])] == ["a"]
            with pytest.raises(LedgerError, match="interrupted"):
                list(ledger.scan("", [State.FAILED]))

    def test_a_repeated_claim_takes_no_turn(self, path, impatient):
        with closing(SQLiteLedger(path)) as ledger:
            first = ledger.write(record("a"), durable=True)
            with turnstile(path):
                assert ledger.write(record("a"), durable=True).record.version == first.version


def pause_before_a_transaction(path):
    """Wait inside the turnstile, holding none of the main database's own locks."""
    ledger = SQLiteLedger(path)
    ledger.write(Record(id="first", tool="t"), durable=False)
    ledger._database.set_trace_callback(lambda sql: "second" in sql and shop.reach("turnstile"))
    ledger.write(Record(id="second", tool="t"), durable=False)


class TestTurnstile:
    @pytest.mark.parametrize("name", ["ledger.db", "link.db"])
    def test_it_excludes_another_process_until_that_dies(self, workers, path, impatient, name):
        (path.parent / "link.db").symlink_to(path)
        with closing(SQLiteLedger(path.parent / name)) as ledger:
            ledger.read("a")
            holder = workers.start(pause_before_a_transaction, path, plan={"turnstile": "wait"})
            holder.waits()
            execute(path, "BEGIN IMMEDIATE; ROLLBACK")  # SQLite itself would let a writer in.
            first = ledger.read("first").record
            for write in (lambda: ledger.write(first, durable=False), lambda: ledger.delete(first)):
                with pytest.raises(LedgerError, match="another process has kept it locked"):
                    write()
            holder.process.kill()
            holder.dies()
            assert ledger.write(first, durable=True).stored

    def test_a_deleted_one_is_not_relied_on(self, path, impatient):
        with closing(SQLiteLedger(path)) as ledger:
            ledger.read("a")
            os.unlink(f"{path}-lock")
            with turnstile(path), pytest.raises(LedgerError, match="kept it locked"):
                ledger.write(record("a"), durable=True)

    def test_queued_threads_give_up_together(self, path, monkeypatch):
        monkeypatch.setattr(sqlite, "_LOCK_TIMEOUT", 1.0)
        together, waiters, sleep = threading.Barrier(8), set(), time.sleep

        def write(n):
            together.wait()
            with pytest.raises(LedgerError):
                ledger.write(Record(id=str(n), tool="t"), durable=False)

        def note_and_sleep(seconds):
            waiters.add(threading.current_thread().name)
            sleep(seconds)

        with closing(SQLiteLedger(path)) as ledger:
            ledger.read("a")
            monkeypatch.setattr(time, "sleep", note_and_sleep)
            with turnstile(path), ThreadPoolExecutor(8, "writer") as pool:
                list(pool.map(write, range(8)))
        assert 0 < len([name for name in waiters if name.startswith("writer")]) < 8


def record(call_id, **fields):
    return Record(id=call_id, tool="t", **fields)


def read_every_file(path):
    """As a grep or a backup does. It drops this process's POSIX locks."""
    for file in path.parent.glob(f"{path.name}*"):
        file.read_bytes()


def visit(path, script="SELECT count(*) FROM records"):
    """Another program opens the file, and closes it."""
    program = "import sqlite3 as s, sys; c = s.connect(sys.argv[1]); c.executescript(sys.argv[2])"
    subprocess.run([sys.executable, "-S", "-c", f"{program}; c.close()", path, script], check=True)


class TestAWorkerThatReadsItsFiles:
    @pytest.fixture
    def ledger(self, path):
        with closing(SQLiteLedger(path)) as opened:
            opened.write(record("a"), durable=True)
            yield opened

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    @pytest.mark.parametrize("has_forked", [False, True])
    def test_no_other_process_deletes_its_log(self, ledger, path, workers, has_forked):
        if has_forked:
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            ledger.read("a")
        read_every_file(path)
        visit(path)
        receipt = shop.call()
        read_every_file(path)
        visit(path)
        assert workers.start(shop.call, order="b").answer() == shop.call(order="b")
        assert (workers.start(shop.call).answer(), shop.effects()) == (receipt, ["a", "b"])

    def test_no_other_process_empties_its_index(self, ledger, path):
        os.truncate(index := f"{path}-shm", 2 * 32768)  # Whoever starts it anew makes it smaller.
        read_every_file(path)
        visit(path)
        assert os.path.getsize(index) == 2 * 32768

    def test_a_checkpoint_during_a_read_gives_no_wrong_answer(self, ledger, path):
        for n in range(300):
            ledger.write(record(str(n), conversation_hash="l", result="1" * 900), durable=False)
        steps = itertools.count()

        def meanwhile():
            if next(steps) == 5:
                read_every_file(path)
                rewrite = (
                    "UPDATE records SET intent = intent || hex(zeroblob(500)), conversation = 0"
                )
                visit(path, f"PRAGMA wal_checkpoint(RESTART); BEGIN; {rewrite}; COMMIT")

        ledger._database.execute("PRAGMA shrink_memory")
        ledger._database.set_progress_handler(meanwhile, 100)
        found = ledger.recent("l", 300)
        assert (len(found.records), len(found.damaged)) in [(300, 0), (0, 0)]

    def test_the_log_is_deleted_only_inside_the_turnstile(self, ledger, path):
        with turnstile(path):  # Another worker is opening the ledger.
            ledger.close()
        assert os.path.exists(f"{path}-wal")
        assert ledger.read("a").record
        ledger.close()
        assert not os.path.exists(f"{path}-wal")


class TestSharedSync:
    @pytest.fixture
    def ledger(self, path):
        with closing(SQLiteLedger(path)) as opened:
            connection(opened)
            yield opened

    @pytest.fixture
    def slow_disk(self, syncs):
        """Each sync is counted, and waits until the test lets one through."""
        disk = SimpleNamespace(began=[], turns=threading.Semaphore(0))
        syncs.append(lambda: disk.began.append(1) or disk.turns.acquire(timeout=30))
        return disk

    def test_claims_made_during_a_sync_wait_for_the_next_and_share_it(self, ledger, slow_disk):
        first = in_background(ledger.write, record("first"), durable=True)
        eventually(lambda: slow_disk.began)
        others = [in_background(ledger.write, record(str(n)), durable=True) for n in range(20)]
        eventually(lambda: len(list(ledger.scan("", [State.RUNNING]))) == 21)
        assert ledger.write(record("completion"), durable=False).stored
        slow_disk.turns.release()
        assert first.result(30).stored
        eventually(lambda: len(slow_disk.began) == 2)
        assert not any(each.done() for each in others)
        slow_disk.turns.release()
        assert all(each.result(30).stored for each in others)
        assert len(slow_disk.began) == 2

    def test_closing_syncs_for_those_who_wait(self, ledger, slow_disk):
        first = in_background(ledger.write, record("first"), durable=True)
        eventually(lambda: slow_disk.began)
        second = in_background(ledger.write, record("second"), durable=True)
        eventually(lambda: ledger.read("second").record)
        closed = in_background(ledger.close)
        slow_disk.turns.release(2)
        assert (first.result(30).stored, second.result(30).stored) == (True, True)
        assert (closed.result(30), len(slow_disk.began)) == (None, 2)

    def test_a_disk_that_cannot_sync_sends_nothing(self, flavour, syncs):
        def fail():
            raise OSError(errno.EIO, "Input/output error")

        bank = Bank()
        charge = bank.tool(flavour)
        syncs.append(fail)
        with pytest.raises(LedgerError, match=r"was not sent.*Input/output error"):
            charge("a")
        assert bank.requests == []
        syncs.clear()
        assert (charge("a"), len(bank.charges)) == ("receipt-1", 1)

    def test_after_a_failed_sync_the_old_log_is_not_relied_on(self, ledger, path, syncs):
        """The system has dropped what it could not write, and later frames depend on those."""
        with closing(SQLiteLedger(path)) as other:  # So that closing ours leaves the log alone.
            other.write(record("earlier", result="x" * 100_000), durable=False)
            syncs.append(lambda: syncs.clear() or os.fsync(2**20))
            with pytest.raises(LedgerError):
                ledger.write(record("a"), durable=True)
            assert ledger.write(record("b"), durable=True).stored
            assert os.path.getsize(f"{path}-wal") < 20_000
            assert len(list(other.scan("", [State.RUNNING]))) == 3

    @pytest.mark.parametrize("signal", [KeyboardInterrupt, RuntimeError])
    def test_a_signal_during_a_sync_stops_only_its_own_call(self, ledger, syncs, signal):
        def interrupt():
            syncs.clear()
            others.append(in_background(ledger.write, record("other"), durable=True))
            eventually(lambda: ledger.read("other").record)
            syncs.append(lambda: others.append("synced"))
            raise signal

        others = []
        syncs.append(interrupt)
        with pytest.raises(signal):
            ledger.write(record("a"), durable=True)
        assert others[0].result(30).stored
        assert others[1:] == ["synced"]

    def test_a_signal_handler_cannot_undo_the_commit_that_it_broke_into(self, ledger):
        def handle_a_signal(statement):
            if "more_holds VALUES" in statement:
                with pytest.raises(LedgerError, match="signal handler") as refusal:
                    ledger.write(record("b"), durable=True)
                refusals.append(refusal)

        refusals = []
        ledger._database.set_trace_callback(handle_a_signal)
        assert ledger.write(record("a", rewording_holds=("x", "y")), durable=True).stored
        assert (len(refusals), [each.id for each in ledger.scan("", list(State))]) == (1, ["a"])

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_a_fork_during_a_sync_leaves_both_able_to_write(self, ledger, slow_disk, syncs):
        waiting = in_background(ledger.write, record("parent"), durable=True)
        eventually(lambda: slow_disk.began)
        syncs.clear()
        threading.Timer(0.05, slow_disk.turns.release).start()
        if not (child := os.fork()):
            try:
                ledger.write(record("child"), durable=True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert waiting.result(30).stored
        assert sorted(each.id for each in ledger.scan("", list(State))) == ["child", "parent"]


class TestTasks:
    @pytest.fixture
    def bank(self):
        return Bank()

    @pytest.fixture
    def charge(self, bank, path):
        @trueact.verified
        async def charge(order, memo=""):
            with closing(sqlite3.connect(path)) as database:
                query = "SELECT count(*) FROM records WHERE instr(intent, ?)"
                assert database.execute(query, [trueact.current().key]).fetchone() == (1,)
            return bank.charge(order)

        return charge

    def test_more_than_there_are_threads_share_syncs(self, bank, charge, syncs):
        count = []
        syncs.append(lambda: count.append(time.sleep(0.05)))

        async def main():
            return await asyncio.gather(*(charge(str(n)) for n in range(40)))

        assert len(set(asyncio.run(main()))) == len(bank.charges) == 40
        assert len(count) < 35  # With none shared there are 40, and a busy machine shares fewer.

    def test_one_that_is_cancelled_or_fails_takes_no_other_with_it(self, bank, charge):
        connection(current_ledger()).execute("PRAGMA max_page_count = 40")

        async def main():
            calls = charge("a"), charge("cancelled"), charge("b", "x" * 200_000), charge("c")
            tasks = [asyncio.create_task(call) for call in calls]
            await asyncio.sleep(0)
            tasks[1].cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

        kinds = [type(each) for each in asyncio.run(main())]
        assert kinds == [str, asyncio.CancelledError, LedgerError, str]
        assert len(bank.charges) == len(stored(State.APPLIED)) == 2
        assert stored(State.RUNNING) == stored(State.IN_DOUBT) == []

    def test_a_loop_that_is_closed_on_them_leaves_no_claim_behind(self, bank):
        loop = asyncio.new_event_loop()
        both_sent = loop.create_future()

        @trueact.verified
        async def charge(order):
            receipt = bank.charge(order)
            if len(bank.charges) == 2:
                loop.call_soon(both_sent.set_result, None)
            await both_sent
            loop.stop()  # Both completions are asked for in the loop's last turn.
            return receipt

        tasks = [loop.create_task(charge(order)) for order in "ab"]
        loop.run_forever()
        loop.close()
        del tasks
        eventually(lambda: gc.collect() >= 0 and not stored(State.RUNNING))
        assert {asyncio.run(charge(order)) for order in "ab"} == {"receipt-1", "receipt-2"}
        assert len(bank.charges) == 2

    def test_with_no_thread_to_be_had_each_fails_and_claims_nothing_later(
        self, bank, charge, monkeypatch
    ):
        def refuse(thread):
            raise RuntimeError("can't start new thread")

        async def main():
            tasks = [asyncio.create_task(charge(order)) for order in "abc"]
            done, _ = await asyncio.wait(tasks, timeout=10)
            return [type(task.exception()) for task in done]

        with ThreadPoolExecutor(2) as pool:
            monkeypatch.setattr(runtimes, "_ledger_threads", pool)
            with monkeypatch.context() as shortage:
                shortage.setattr(threading.Thread, "start", refuse)
                kinds = asyncio.run(main())
            pool.submit(int)  # Its first thread finds all that was left in the queue.
        assert (stored(State.RUNNING), kinds, bank.requests) == ([], [RuntimeError] * 3, [])


@pytest.mark.usefixtures("impatient")
class TestOutage:
    def test_before_the_send_nothing_is_sent(self, flavour, path):
        bank = Bank()
        charge = bank.tool(flavour)
        stored()
        with turnstile(path), pytest.raises(LedgerError, match="was not sent"):
            charge("a")
        assert bank.requests == []
        assert charge("a") == "receipt-1"

    def test_a_full_disk_sends_nothing(self, flavour):
        bank = Bank()
        connection(current_ledger()).execute("PRAGMA max_page_count = 1")
        with pytest.raises(LedgerError, match="full"):
            bank.tool(flavour)("a", memo="x" * 100_000)
        assert bank.requests == []

    def test_after_the_send_the_result_is_returned_and_stored_later(self, flavour, path):
        bank = Bank()
        with ExitStack() as outage:

            @flavour.verified()
            def charge(order):
                outage.enter_context(turnstile(path))
                return bank.charge(order)

            assert charge("a") == "receipt-1"
            assert len(stored(State.RUNNING)) == 1
        eventually(lambda: stored(State.APPLIED))
        assert charge("a") == "receipt-1"
        assert len(bank.charges) == 1

    @pytest.mark.parametrize("is_repeated", [True, False])
    def test_a_result_that_is_refused_stops_a_repeat_or_is_stored_later(
        self, flavour, path, is_repeated
    ):
        trueact.configure(lease=0.2)
        bank = Bank()

        @flavour.verified(retry=Retry(deadline=30))
        def charge(order):
            refuse = "SELECT RAISE(ABORT, 'disk trouble')"
            when = "BEFORE UPDATE ON records WHEN NEW.state = 'applied'"
            execute(path, f"CREATE TRIGGER IF NOT EXISTS trouble {when} BEGIN {refuse}; END")
            return bank.charge(order)

        assert charge("a") == "receipt-1"
        if is_repeated:
            with pytest.raises(trueact.ResultLost):  # Its run knows that it worked.
                charge("a")
        assert not stored(State.APPLIED)
        execute(path, "DROP TRIGGER trouble")
        if not is_repeated:
            eventually(lambda: stored(State.APPLIED))
        assert len(bank.charges) == 1

    @pytest.mark.parametrize("make", [threading.Lock, lambda: b"x" * 2**25], ids=["live", "large"])
    def test_a_result_that_cannot_be_stored(self, flavour, make):
        bank, result = Bank(), make()

        @flavour.verified()
        def charge(order) -> dict:
            return {"receipt": bank.charge(order), "handle": result}

        assert charge("a")["handle"] is result
        with pytest.raises(ResultLost, match="succeeded"):
            charge("a")
        assert len(bank.charges) == 1
