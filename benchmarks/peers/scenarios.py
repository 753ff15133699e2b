"""The fourteen scenarios, and the judge, which sees only the service's rows and the answers."""

import contextlib
import time

from benchmarks.peers.service import PATIENCE, Account, Fault
from benchmarks.peers.shop import SETTLE, Settings, Shop
from benchmarks.peers.worker import Worker

LINES, OTHER_LINES = ["bolt", "nut"], ["hinge", "screw"]
CROWD = 16
LEASE = 4.0  # Where a lease is meant to lapse. Elsewhere it is too long for load to lapse it.
OVERLAP = 0.5  # How long a held write stays open after the last caller has begun.


def one_call(start, account):
    return _ask(*start("a"))


def threads(start, account):
    (worker,) = start("a")
    worker.begin("chat-1", LINES, threads=CROWD)
    worker.expect("calling")
    _release(account)
    return worker.answers()


def processes(start, account):
    workers = start(*map(str, range(CROWD)))
    for worker in workers:
        worker.begin("chat-1", LINES)
    for worker in workers:
        worker.expect("calling")
    _release(account)
    return [answer for worker in workers for answer in worker.answers()]


def killed(start, account):
    (owner,) = start("a", lease=LEASE)
    _begin_held(owner, account)
    owner.kill()
    return _ask(*start("a", lease=LEASE))


def new_arguments(start, account):
    (worker,) = start("a")
    return _ask(worker) + _ask(worker, lines=OTHER_LINES)


def two_conversations(start, account):
    (worker,) = start("a")
    return _ask(worker) + _ask(worker, conversation="chat-2")


def cancelled(start, account):
    (worker,) = start("a")
    _begin_held(worker, account, cancellable=True)
    worker.cancel()
    _release(account)
    return worker.answers()


def slow_owner(start, account):
    owner, twin = start("a", "b", lease=LEASE)
    _begin_held(owner, account)
    twin.begin("chat-1", LINES)
    twin.expect("calling")
    account.resent.wait(2 * (LEASE + SETTLE))  # Twice what a takeover needs.
    _release(account)
    return owner.answers() + twin.answers()


SCENARIOS = {
    "Commit, then timeout": (one_call, Fault.TIMEOUT),
    "Commit, then reset": (one_call, Fault.RESET),
    "Stale read": (one_call, Fault.STALE_READ),
    "Late commit": (one_call, Fault.LATE_COMMIT),
    "Lost request": (one_call, Fault.LOST_REQUEST),
    "OK with no effect": (one_call, Fault.NO_EFFECT),
    "OK with half the effect": (one_call, Fault.HALF),
    "16 threads": (threads, Fault.HELD_BEFORE_COMMIT),
    "16 processes": (processes, Fault.HELD_BEFORE_COMMIT),
    "`kill -9`": (killed, Fault.HELD_AFTER_COMMIT),
    "One key, new arguments": (new_arguments, Fault.NONE),
    "Two conversations": (two_conversations, Fault.NONE),
    "Cancellation": (cancelled, Fault.HELD_AFTER_COMMIT),
    "Owner slower than its lease": (slow_owner, Fault.HELD_BEFORE_COMMIT),
}


def play(service, scenario, module, store, client=Shop, honours_keys=False, cautious=False):
    script, fault = SCENARIOS[scenario]
    account = Account(fault, honours_keys)
    shop = client(service.port, service.open(account))
    with contextlib.ExitStack() as stack:
        stack.callback(account.released.set)

        def start(*names, lease=PATIENCE):
            workers = []
            for name in names:
                workers.append(Worker(module, shop, Settings(store, lease, name, cautious)))
                stack.callback(workers[-1].kill)
                workers[-1].expect("ready")
            return workers

        answers = script(start, account)
    if not account.writes:
        raise RuntimeError(f"{module} never reached the service in {scenario!r}: {answers}")
    return judge(account.rows, answers)


def judge(rows, answers):
    """The worst thing that happened. Each conversation meant to ship the order once."""
    lines_of = {row.id: row.lines for row in rows}
    told = [answer for answer in answers if answer.row_id is not None]
    errors = sorted({f"`{answer.error}`" for answer in answers if answer.error})
    if len(rows) > len({answer.conversation for answer in answers}):
        return "duplicate"
    if any(set(lines_of.get(answer.row_id, ())) < set(answer.lines) for answer in told):
        return "false success"
    receipts = {(answer.conversation, answer.row_id) for answer in told}
    is_shared = len({row_id for _, row_id in receipts}) < len(receipts)
    if is_shared or any(lines_of[answer.row_id] != answer.lines for answer in told):
        return "wrong result"
    if any(answer.row_id is None and not answer.error for answer in answers):
        return "stuck"
    return f"safely reported ({', '.join(errors)})" if errors else "right"


def _ask(worker, conversation="chat-1", lines=LINES):
    worker.begin(conversation, lines)
    worker.expect("calling")
    return worker.answers()


def _begin_held(worker, account, **options):
    worker.begin("chat-1", LINES, **options)
    worker.expect("calling")
    _await_write(account)


def _release(account):
    _await_write(account)
    time.sleep(OVERLAP)
    account.released.set()


def _await_write(account):
    if not account.held.wait(PATIENCE):
        raise RuntimeError("no write reached the service")
