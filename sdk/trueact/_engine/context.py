"""What is running here: the run and its writes so far, who is asking, and the enclosing call."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from trueact._core.errors import ConfigError
from trueact._core.forking import in_child
from trueact._engine.outcomes import Call
from trueact._ledger.record import Record
from trueact._values.codec import decode
from trueact._values.digest import digest

if TYPE_CHECKING:
    from trueact._engine.call import ToolCall
    from trueact._engine.identity import Identity
    from trueact._engine.run import Run

# Puts a question, which has an id, to a person. It raises the framework's pause, and on resume
# gives the answer to that very question. `None` means that this agent cannot ask.
Ask = Callable[[str, str], bool | None]

_MOST_PASSES = 16


@dataclass(frozen=True, slots=True)
class Current:
    """What a tool and its callbacks know about the call that they serve."""

    key: str
    attempt: int
    before: Any
    first_sent_at: datetime


class Done(NamedTuple):
    """Where a call stands in an `Order`."""

    writes: int
    unprotected: int
    scope: str | None
    first_id: str


class Order:
    """The writes of one pass through some code: an entry into a run, or an `Asker`'s work.

    A call that is meant again gets a record of its own. These are its *occurrences*, numbered
    from 0, and a later pass through the same code meets them in that order.
    """

    writes = 0  # Those that took effect, or were met for the first time. A person's input too.
    unprotected = 0  # Calls of tools that may or may not write.
    is_resumed = False  # It goes on from a checkpoint, so it does not begin at the run's start.
    was_paused: bool | None = None  # Before that, and so a person has spoken. `None`: not known.
    last_answered: str | None = None  # The reference of the last write that returned.
    last_doubt: Record | None = None  # The last write, if it failed and may have landed.
    started_again_at: str | None = None
    last_failed: str | None = None  # The first id of the last write, if that failed.
    has_calls = has_just_failed = was_rewound = reuses_call_ids = False
    earlier: "list[Record] | None" = None  # The conversation's last calls, when the pass began.

    def __init__(self) -> None:
        self.token = os.urandom(4).hex()
        # With the tokens of the passes that this one has replayed. Its new records carry them.
        self.passes: tuple[str, ...] = (self.token,)
        self.done: dict[str, Done] = {}  # By id.
        # By reference, the askers who were told that it worked. The ledger may not know yet.
        self.answered: dict[str, set[str]] = {}
        self.answered_askers: set[str] = set()  # All of those.
        self.failed_askers: list[Asker] = []  # Those that have just tried that call in vain.
        self.owed: set[str] = set()  # Ids that a retry has yet to come to.
        self.moved: dict[tuple[str, str | None], str] = {}  # First ids that a scope uses instead.
        self.first_writes: dict[str, str] = {}  # By `Asker.name`.
        # By scope: the reply and the subject of its last write, the latter only if it was told
        # `Repeated` and may confirm.
        self.offers: dict[str, tuple[str, str]] = {}
        self.looping: set[str] = set()  # Subjects that a model has asked for twice in a row.
        # By first id: the traits of stored occurrences that no call has matched yet, the places
        # after those, and the variants that have looked.
        self.unmatched: dict[str, tuple[dict[int, dict[str, str]], Iterator[int], set[object]]] = {}
        self._at: dict[tuple[str, object], int] = {}
        self._counts: dict[str, int] = {}
        self._given_back: dict[str, set[int]] = {}

    def join(self, passes: tuple[str, ...]) -> bool:
        """This pass has come to a record of those. Say whether that is news."""
        if passes == self.passes:
            return False
        is_news = set(passes).isdisjoint(self.passes)
        self.passes = tuple(dict.fromkeys((self.token, *passes, *self.passes)))[:_MOST_PASSES]
        return is_news

    def has_made(self, first_id: str) -> bool:
        return first_id in self._counts

    def take(self, first_id: str, variant: object) -> int:
        """The occurrence to look at first. Each variant has its own, and `None` is always new."""
        with _lock:
            at = self._at.get((first_id, variant))
            if at is None:
                spare = self._given_back.get(first_id)
                at = min(spare) if spare else self._counts.get(first_id, 0)
            self.reach(first_id, variant, at)
            return at

    def reach(self, first_id: str, variant: object, at: int) -> None:
        with _lock:
            if variant is not None:
                self._at[first_id, variant] = at
            self._counts[first_id] = max(self._counts.get(first_id, 0), at + 1)
            if first_id in self._given_back:
                self._given_back[first_id].discard(at)

    def note(self, identity: "Identity", entry: Call) -> None:
        """A write has ended."""
        draft, who, first_id = identity.draft, identity.asker, identity.first_id
        with _lock:
            is_success = entry.outcome in ("success", "silent")
            self.owed.discard(draft.id)
            is_met = is_success and draft.id not in self.done
            is_news = entry.attempts > 0 or (is_met and entry.reference not in self.done)
            self.writes += is_news and entry.effect != "absent"
            if is_met or (is_news and is_success):
                self.done[draft.id] = Done(self.writes, self.unprotected, draft.scope, first_id)
            if is_success and entry.reference:
                self.answered.setdefault(entry.reference, set()).add(who.name if who else "")
                self.last_answered = entry.reference
                if who is not None:
                    self.answered_askers.add(who.name)
            elif entry.attempts:  # It was sent again, so its earlier answer has been refuted.
                self.answered.pop(entry.reference or "", None)
            self.has_just_failed = has_failed = not (is_success or entry._is_once)
            if self.last_failed != first_id or not has_failed:
                self.failed_askers = []
            self.failed_askers += [who] if who and has_failed else []
            self.last_failed = first_id if has_failed else None
            self.last_doubt = draft if has_failed and entry.effect != "absent" else None
            # After a failure, the next such call is a retry of that one.
            if has_failed and (identity.variant is None or entry.effect != "absent"):
                self._given_back.setdefault(first_id, set()).add(identity.occurrence)

    def start_again(self, first_id: str) -> None:
        """If this is a retry, it will also come to the writes that followed that one."""
        with _lock:
            since = self.done[first_id].writes if first_id in self.done else self.writes
            again = {each: done for each, done in self.done.items() if done.writes >= since}
            self.owed, self.started_again_at = again.keys() - {first_id}, first_id
            self.has_just_failed, self.was_rewound = False, True
            firsts = {self.last_failed, *(done.first_id for done in again.values())}
            self.done = {each: done for each, done in self.done.items() if each not in again}
            self._at = {key: at for key, at in self._at.items() if key[0] not in firsts}
            for each in filter(None, firsts):
                for by_first_id in (self._counts, self._given_back, self.unmatched):
                    by_first_id.pop(each, None)

    def rewind(self) -> None:
        """The same code is about to run again, from its start."""
        with _lock:
            self.has_just_failed, self.was_rewound, self.was_paused = False, True, None
            for each in (self.done, self._at, self._counts, self._given_back, self.unmatched):
                each.clear()


class Asker:
    """One execution of something that a framework may replay: a model's request, or a node.

    Its `id` and `reply` must be the same in a replay, whichever process makes that.
    """

    def __init__(self, id: str, reply: str | None = None, is_model: bool = False) -> None:
        self.id, self.reply = digest(id)[:16], "" if reply is None else digest(reply)[:8]
        self.name = f"{self.id}/{self.reply}".removesuffix("/")
        self.is_model, self.run, self.order = is_model, active_run(), Order()
        self.turns = count()  # Numbers the sub-agents that it starts.


class Loan(NamedTuple):
    """The run of a plain thread's starter. Such a thread may well serve others too."""

    run: "weakref.ref[Run]"
    own_calls: set[str]


@dataclass(slots=True, eq=False)
class Steps:
    """What a call's inner calls have done, over all of its attempts."""

    had_effect: bool = False
    open: set[str] = field(default_factory=set)  # Ids of those running or left unresolved.
    absent_error: BaseException | None = None  # From the last one, if that was proven absent.


class Frame:
    """One execution of a tool's body, or of one of its callbacks. Enter it to make it current."""

    is_open = True
    has_returned = False
    steps_done = 0
    has_failed_step = False
    _places: "dict[tuple[str, int], Run | None] | None" = None

    def __init__(self, call: "ToolCall", is_check: bool = False) -> None:
        # A connection that the tool opens may keep this frame for hours, by copying its context.
        # So the frame keeps only what later steps need, and not the call's objects.
        self._call, self.tool, self.run, self.outer = (
            weakref.ref(call),
            call.tool,
            call.run,
            call.outer,
        )
        self.is_recorded, self.is_whole = call.is_recorded, call.is_whole
        self.outside_error_id = id(call.outside_error)
        self.is_check = is_check  # A callback that only reads. Calls made from it are not steps.
        self.record = record = call.claim.record
        # Copied, since an attempt may outlive this version of the record.
        self.id, self.key, self.step_prefix = record.id, record.key, record.step_prefix
        self._attempt = record.attempts
        self._before = record.before and call.arguments.held_back.get(record.before, record.before)
        self._first_sent_at = record.first_sent_at or call.began

    def __enter__(self) -> None:
        self._token = _frame.set(self)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self.has_returned, self.is_open = kind is None, False
        try:  # noqa: SIM105
            _frame.reset(self._token)
        except ValueError:  # A dropped coroutine is closed in another context.
            pass
        del self._token  # It holds the frame before this one.

    @property
    def steps(self) -> Steps:
        with _lock:
            if (call := self._call()) is None:
                return Steps()
            call.steps = call.steps or Steps()
            return call.steps

    def lineage(self) -> "Iterator[Frame]":
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.outer

    def take_place(self, step: str, run: "Run | None") -> int:
        """This step's position among identical ones.

        Those of a run that the body opened, as for a sub-agent, are repeats and share a place.
        """
        with _lock:
            places = self._places = self._places or {}
            for place in count():
                holder = places.get((step, place), self)
                if holder is self or (holder is run and run is not self.run):
                    break
            places[step, place] = run
            return place

    def give_back(self, step: str, place: int) -> None:
        """After a failure, the next identical step is a repeat of it and not another one."""
        with _lock:
            (self._places or {}).pop((step, place), None)

    def before_step(self) -> None:
        call = self._call() if self.steps_done else None
        for interceptor in call.interceptors if call else ():
            interceptor.next_step()

    def after_step(self, step: "Identity", entry: Call, error: BaseException | None) -> None:
        if not self.is_check:
            steps = self.steps
            steps.had_effect |= entry.effect != "absent"
            steps.absent_error = error if entry.effect == "absent" else None
            if entry.effect in ("applied", "unverified", "pending", "absent"):
                steps.open.discard(step.draft.id)
        if entry.outcome in ("success", "silent"):
            self.steps_done += 1
            return
        self.has_failed_step = True
        if step.place is not None:
            self.give_back(step.subject, step.place)


@dataclass(slots=True, eq=False)
class Dispatch:
    """A framework's handling of one request from the model."""

    tool: str
    calls: list[Call] = field(default_factory=list)  # The last to end is the tool's own.
    is_open: bool = True
    ask: Ask | None = None
    user: str | None = None
    # It was let through as a repeat. This blocks, and raises if it may not be a new call instead.
    admit_as_new: Callable[[], None] | None = None


dispatching: ContextVar[Dispatch | None] = ContextVar("trueact_dispatch", default=None)
# The id that the model gave its request. An integration sets it around the framework's dispatch.
model_call_id: ContextVar[str | None] = ContextVar("trueact_model_call_id", default=None)
innermost_run: ContextVar["Run | None"] = ContextVar("trueact_run", default=None)
loan: ContextVar[Loan | None] = ContextVar("trueact_loan", default=None)
asker: ContextVar[Asker | None] = ContextVar("trueact_asker", default=None)
# Names the sub-agent's invocation, or the branch of a fan-out.
scope: ContextVar[str | None] = ContextVar("trueact_scope", default=None)
in_saga: ContextVar[Any] = ContextVar("trueact_saga", default=None)  # An `_undo.saga.Saga`.
open_runs: set["Run"] = set()

_frame: ContextVar[Frame | None] = ContextVar("trueact_frame", default=None)
# What a pool's job takes from its submitter.
FOLLOWED: list[ContextVar[Any]] = [
    *(innermost_run, loan, asker, scope, dispatching, model_call_id, in_saga, _frame)
]
_lock = threading.RLock()


def current() -> Current:
    """The running call's `key`, `attempt`, `before` and `first_sent_at`.

    ```python
    @verified
    def pay(order: str) -> None:
        payments.create(order, idempotency_key=current().key)

    pay("A1")
    ```
    """
    frame = _frame.get()
    if frame is None:
        raise ConfigError(
            "current() works only inside a @verified tool, its postcondition, its `before` or its"
            " `repair`, and in the tasks and pool jobs that they start."
        )
    if frame.is_check and (call := frame._call()) is not None:
        call.check_may_use_key = True
    before = None if frame._before is None else decode(frame._before)
    sent_at = datetime.fromtimestamp(frame._first_sent_at, UTC)
    return Current(frame.key, frame._attempt or 1, before, sent_at)


def active_run() -> "Run | None":
    found = innermost_run.get()
    while found is not None and found._is_stray:
        found = found._enclosing
    if found is None and (lent := loan.get()) is not None:
        found = lent.run()
        return found if found is not None and not found._has_ended else None
    return found


def open_saga() -> Any:
    """A task may outlive the saga that started it."""
    saga = in_saga.get()
    while saga is not None and not saga.takes_steps_of(active_run()):
        saga = saga.outer
    return saga


def open_frame() -> Frame | None:
    """The enclosing call, unless this is a task that has outlived it.

    A task left behind by a failed attempt still makes that call's steps, as its retry will.
    """
    frame = _frame.get()
    if frame is None or frame.is_open:
        return frame
    return None if frame.has_returned or frame.run is not active_run() else frame


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A dropped coroutine is closed in another context.
            variable.reset(token)


def in_scope(*name: str | int | None) -> contextlib.AbstractContextManager[None]:
    """For a sub-agent's invocation or a branch. Its name must be the same after a resume."""
    return setting(scope, digest(scope.get(), name)[:16])


def put_back(before: Context) -> None:
    """Ctrl-C can land on the very step that would have closed a call, or its span."""
    for variable, value in copy_context().items():
        is_ours = variable.name.startswith("trueact_") or variable.name == "current_context"
        if is_ours and value is not (old := before.copy().run(variable.get)):
            if isinstance(value, Frame | Dispatch):
                value.is_open = False
            variable.set(old)


def outside_any_call() -> contextlib.AbstractContextManager[None]:
    return setting(_frame, None)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


in_child(_renew_lock)
