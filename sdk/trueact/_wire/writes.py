"""The writes of the attempt that is running here."""

import re
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from types import FrameType
from typing import Any, Protocol

from trueact._failures.witness import running
from trueact._wire.loops import Place, Visit, Way, is_plain_loop, way_between


class Callers(dict[object, bool | None]):
    """Some packages. It remembers, by a module's name, whether that module is in one of them."""

    def __init__(self, *packages: str) -> None:
        self.prefixes = tuple(f"{package}." for package in packages)
        self["trueact._engine.attempt"] = None  # Where the search ends.

    def __missing__(self, module: object) -> bool | None:
        return self.setdefault(module, f"{module}.".startswith(self.prefixes))

    def are_calling(self) -> bool:
        """Whether their code stands between the tool's attempt and here."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (found := self[frame.f_globals.get("__name__")]) is False:
            frame = frame.f_back
        return frame is not None and found is True


# What these send is the running of the program, and not the tool's work. None may be a module that
# stands round the tool's own requests, as a decorator, a session or an instrumentor does.
BYSTANDERS = Callers(
    *("trueact._ledger", "trueact._telemetry", "logging", "structlog", "loguru._handler"),
    *("sentry_sdk.client", "sentry_sdk.transport", "sentry_sdk.worker"),
    *("opentelemetry.sdk", "opentelemetry.exporter", "langsmith.client"),
    *("langfuse._client.resource_manager", "langfuse._task_manager"),
    *("langgraph.checkpoint", "langgraph.store", "langgraph.cache", "google.adk.sessions"),
    *("agents.memory", "agents.extensions.memory", "agents.tracing", "celery.backends"),
    *("google.auth.credentials", "google.auth.impersonated_credentials", "google.oauth2"),
    *("botocore.credentials", "redis.lock", "redis.asyncio.lock"),
    *("django.core.cache", "diskcache.core", "requests_cache.backends"),
)
# These only pass a write on. None is a bystander, or sends again what has landed.
_CARRIERS = Callers(
    *("trueact._wire", "trueact._runtime", "trueact.services", "smtplib"),
    *("http", "urllib", "urllib3", "requests", "httpx", "httpx2", "aiohttp"),
)
_met_carriers: set[object] = set()  # Their modules so far. A plain set is much quicker to ask.
_NOWHERE = Visit(None), 0
POLL = re.compile(r"(?i)(?:status|poll|progress|results?|heartbeat|keep.?alive|typing|\bping)/?$")
# Each try at the real work may begin with one of these.
_PRELUDE = re.compile(
    r"(?i)/(?:locks?|leases?)\b|(?<![a-z])(?:sessions?|auth(?:enticate)?|(?:log|sign).?[io]n"
    r"|token|refresh|connect|acquire|check|validate|lookup|query|logs?|metrics|audit)/?$"
)


class Fate(StrEnum):
    UNSENT = auto()  # No connection, or turned away for now.
    REJECTED = auto()
    LANDED = auto()
    UNKNOWN = auto()


class HeldBack(BaseException):
    """A second write, while the first may have landed. No client retries a `BaseException`."""


class HeldBackInThread(HeldBack, Exception):
    """A worker dies of anything but an `Exception`, and whoever waits for it would then hang."""


@dataclass(eq=False)
class _Request:
    method: str
    host: str
    path: str = ""
    detail: Hashable = None  # Tells targets on one path apart, and is never shown.
    key: str | None = None  # By which the service deduplicates.
    is_idempotent: bool = False


class Write(_Request):
    """What is learnt about it starts as the class's defaults, which cost a request nothing."""

    fate: Fate | None = None  # None while it is under way.
    may_be_expected: bool = False  # "Not found" or "exists already", which tools often handle.
    retry_after: float | None = None
    content: int | None = None  # A hash of what it says, if its watcher can tell.
    may_refuse_in_body: bool = False  # With a 200, as Slack and GraphQL do.
    # How many frames above `begin` its client is usually entered, and in which module.
    entry: tuple[int, str | None] = 2, None
    place: Place = _NOWHERE  # In the tool's code.
    is_in_a_handler = False
    may_be_a_repeat = False  # Of one that landed, by the tool's own retry.
    # For a fate that is known only later: sets it, or leaves it. Asked whenever the fate matters.
    look_again: Callable[["Write"], None] | None = None
    # From chaos: the watcher does not send it, and loses the request or answers with this status.
    is_dropped: bool = False
    answer: tuple[int, dict[str, str]] | None = None
    answer_body: bytes = b"{}"  # A ready policy answers too, with what an earlier try made.
    finds_it_done: bool = False  # It was refused as needless: a DELETE of what has gone.
    is_redirected: bool = False  # The request that follows it speaks for it.

    @property
    def target(self) -> Hashable:
        return self.method, self.host.lower(), self.path.rstrip("/"), self.detail

    @property
    def did_nothing(self) -> bool:
        return self.fate in (Fate.UNSENT, Fate.REJECTED)

    def repeats(self, earlier: "Write") -> bool:
        """Whether the two together can have only one effect."""
        has_same_key = self.key is not None and self.key == earlier.key
        return has_same_key or (self.is_idempotent and earlier.is_idempotent)


class Sabotage(Protocol):
    def before_write(self, write: Write, is_http: bool) -> None: ...

    def loses_reply(self) -> bool: ...


class Writes:
    has_other_effects = False  # A process, a file or a socket that nothing watches.
    was_repeat_held = False
    round_aiohttp: Callable[..., Any] | None = None  # How a ready policy marks its requests.
    _has_repeated_a_read = False
    _indexed = 0  # How many of `all` are in `_latest`.

    def __init__(self, reads: Sequence[str], holds_back: bool) -> None:
        self.is_open = True
        self.sabotage: Sabotage | None = None
        self.all: list[Write] = []
        self.notes: dict[Hashable, object] = {}  # For a watcher's own use.
        self.threads: set[int] = set()  # Those that the attempt has started, while they run.
        self._reads, self.holds_back = reads, holds_back
        self._doubtful: dict[Hashable, dict[Write, None]] = {}
        self._latest: dict[Hashable, Write] = {}  # By target.
        self._same: dict[Hashable, Write] = {}  # By target and content, since the last clean-up.
        self._outside = id(sys.exception())  # The tool's caller may be handling one.
        self._plain_loop: Place | None = None  # It has been found to send again on purpose.

    def counts(self, write: Write) -> bool:
        """Whether it is the tool's own, and was not declared a read."""
        return not (self._is_declared(write) or BYSTANDERS.are_calling())

    def begin(self, write: Write, is_http: bool = False) -> Write | None:
        """Note a write that is about to be sent. `None` means that it is none of our business.

        An HTTP write must get its fate from `end`, so that thousands under way cost nothing here.
        """
        if self._reads and self._is_declared(write):
            return None
        depth, module = write.entry  # Each frame that is looked at must be made first.
        try:
            frame: Any = sys._getframe(depth)
        except ValueError:
            frame = None
        if frame and frame.f_globals.get("__name__") == module:
            frame = frame.f_back or frame
        else:
            frame = sys._getframe(2)
        while frame.f_globals.get("__name__") in _met_carriers and (caller := frame.f_back):
            frame = caller
        visit = frame.f_trace
        place = (visit, frame.f_lasti) if type(visit) is Visit else self._place_of(frame)
        if place is None:
            return None
        write.place = place
        if sys.exception() is not None:
            write.is_in_a_handler = id(sys.exception()) != self._outside
        if self._doubtful:
            self.hold_back(write)
        if place != self._plain_loop and self.all and self.holds_back:
            self._hold_back_a_repeat(write, frame)
        self.all.append(write)
        if not is_http:
            self._suspect(write)
        if self.sabotage is not None:
            self.sabotage.before_write(write, is_http)
        return write

    def hold_back(self, write: Write) -> None:
        """Raise if sending this could repeat a write whose fate is unknown."""
        if self.holds_back and self._doubtful and write.target in self._doubtful:
            for earlier in self._in_doubt(write.target):
                if earlier.fate is Fate.UNKNOWN and not write.repeats(earlier):
                    raise self._held_back(write, "may have landed")

    def end(self, write: Write, fate: Fate) -> bool:
        """Whether chaos wants the reply lost. If so, the watcher raises its client's own error."""
        is_lost = fate is Fate.LANDED and self.sabotage is not None and self.sabotage.loses_reply()
        if is_lost:
            fate, write.look_again = Fate.UNKNOWN, None
        write.fate = fate
        if fate is Fate.UNKNOWN or write.look_again is not None:
            self._suspect(write)
        return is_lost

    def never_sent(self, write: Write, fate: Fate = Fate.UNSENT) -> None:
        """Note a write that failed before it could begin."""
        if self.counts(write):
            write.fate = fate
            self.all.append(write)

    def note_read(self, request: Hashable) -> None:
        self._has_repeated_a_read |= request in self.notes
        self.notes[request] = None

    def had_no_effect(self) -> bool | None:
        """For `unsent`. `None` means that the watchers cannot say."""
        if not self.all:  # Some services write on a GET, and its client may have retried that.
            return False if self._has_repeated_a_read else None
        return not self.has_other_effects and all(write.did_nothing for write in self.settled())

    def settled(self) -> list[Write]:
        """Each write as it stands. A retry that landed closes the unknown that it repeated."""
        writes, landed = list(self.all), {}
        for write in writes:
            if write.look_again is not None:
                write.look_again(write)
        for write in reversed(writes):
            if write.fate is Fate.LANDED or write.finds_it_done:
                landed[write.target, write.key] = write
            elif write.fate is Fate.UNKNOWN:
                retry = landed.get((write.target, write.key))
                write.fate = Fate.LANDED if retry and retry.repeats(write) else Fate.UNKNOWN
        return writes

    def _place_of(self, frame: FrameType | None) -> Place | None:
        """`None` if a bystander is calling. None is above a frame that has a visit."""
        place, unvisited = None, []
        while frame is not None:
            module = frame.f_globals.get("__name__")
            if (is_bystander := BYSTANDERS[module]) is None:
                break
            if is_bystander:
                return None
            if type(visit := self.notes.get(frame, frame.f_trace)) is Visit:
                place = visit, frame.f_lasti
                break
            if _CARRIERS[module]:
                _met_carriers.add(module)
            else:
                unvisited.append(frame)
            frame = frame.f_back
        for frame in reversed(unvisited):
            place = Visit(place), frame.f_lasti
            if frame.f_trace is None:
                frame.f_trace = place[0]
            else:  # A debugger has taken it.
                self.notes[frame] = place[0]
        return place or _NOWHERE

    def _hold_back_a_repeat(self, write: Write, frame: FrameType) -> None:
        """Raise if the tool's own retry would send again what has landed."""
        first = next(iter(self.all), write)  # Another thread may have withdrawn it.
        if first.place == write.place and is_plain_loop(write.place, frame):
            self._plain_loop = write.place  # A batch, which then costs nothing more.
            return
        for each in (new := self.all[self._indexed :]):
            target = each.target
            self._latest[target] = self._same[target, each.content] = each
            if each.is_in_a_handler or each.method == "DELETE":  # It may undo what went before.
                self._same.clear()
        self._indexed += len(new)
        target = write.target
        same = self._same.get((target, write.content)) if write.content else None
        if (earlier := same or self._latest.get(target)) is None or write.repeats(earlier):
            return
        way = way_between(earlier.place, write.place, frame, self.notes)
        if earlier.is_in_a_handler or (write.is_in_a_handler and way is not Way.HANDLING):
            return  # It reports a failure, or cleans up after one.
        if way is Way.PLAIN or POLL.search(write.path) or _PRELUDE.search(write.path):
            return
        if earlier.look_again is not None:
            earlier.look_again(earlier)
        if earlier.fate is not Fate.LANDED:
            return
        if same and way is Way.CAUGHT:
            self.was_repeat_held = True
            raise self._held_back(write, "has landed")
        write.may_be_a_repeat = same is not None or way is Way.CAUGHT

    def _held_back(self, write: Write, fate: str) -> HeldBack:
        kind = HeldBackInThread if threading.get_ident() in self.threads else HeldBack
        return kind(f"{write.method} to {write.host} {fate} already.")

    def _is_declared(self, write: Write) -> bool:
        request = f"{write.method} {write.host}{write.path}"
        return any(fnmatchcase(request, pattern) for pattern in self._reads)

    def _suspect(self, write: Write) -> None:
        self._doubtful.setdefault(write.target, {})[write] = None

    def _in_doubt(self, target: Hashable) -> list[Write]:
        """Those that are unknown or under way. The rest are dropped, to keep a batch quick."""
        earlier = self._doubtful[target]
        for write in list(earlier):
            if write.look_again is not None:
                write.look_again(write)
            if write.fate not in (None, Fate.UNKNOWN):
                earlier.pop(write, None)
        return list(earlier)


def watching() -> Writes | None:
    """Where to note a write, or `None` outside an attempt."""
    writes: Writes | None = running.get()
    return writes if writes is not None and writes.is_open else None


class unwatched:  # Not a generator, which would cost each request several times as much.
    """For a client's own work, which a watcher beneath it must not note again."""

    def __enter__(self) -> None:
        self._token = running.set(None)

    def __exit__(self, *error: object) -> None:
        try:  # noqa: SIM105
            running.reset(self._token)
        except ValueError:  # A dropped coroutine is closed in another context.
            pass
