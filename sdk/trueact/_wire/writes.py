"""The writes of the attempt that is running here."""

import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from types import FrameType
from typing import Any, Protocol

from trueact._failures.witness import running
from trueact._wire.starting_over import is_starting_over

Entry = tuple[int, str]  # How many frames up, and in which module.
_HERE: Entry = 0, ""


class Callers(dict[object, bool | None]):
    """Some packages. It remembers, by a module's name, whether that module is in one of them."""

    def __init__(self, *packages: str) -> None:
        self.prefixes = tuple(f"{package}." for package in packages)
        self["trueact._engine.attempt"] = None  # Where the search ends.

    def __missing__(self, module: object) -> bool | None:
        return self.setdefault(module, f"{module}.".startswith(self.prefixes))

    def are_calling(self, entry: Entry = _HERE) -> bool:
        """Whether their code stands between the tool's attempt and here.

        Each frame that is looked at must be made first, so a watcher may say where its client
        is usually entered. If it is there, the search starts from there.
        """
        try:
            frame: FrameType | None = sys._getframe(1 + entry[0])
        except ValueError:
            frame = None
        if frame is None or frame.f_globals.get("__name__") != entry[1]:
            frame = sys._getframe(1)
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


class Fate(StrEnum):
    UNSENT = auto()  # No connection, or turned away for now.
    REJECTED = auto()
    LANDED = auto()
    UNKNOWN = auto()


class HeldBack(BaseException):
    """A second write, after one that may have landed. No client retries a `BaseException`."""


class HeldBackInThread(HeldBack, Exception):
    """A worker dies of anything but an `Exception`, and whoever waits for it would then hang."""


class ThreadJob:
    """Work that an attempt has given to a thread. Its times are turns, which never tie."""

    _turns = itertools.count()

    def __init__(self) -> None:
        self.asked_at = next(self._turns)
        self.left_at: int | None = None  # When the tool stopped waiting for it.

    def waited_for(self, is_running: bool) -> None:
        self.left_at = next(self._turns) if is_running else None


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
    content: int | None = None  # A hash of where it goes and what it says, if that is known.
    job: ThreadJob | None = None
    may_refuse_in_body: bool = False  # With a 200, as Slack and GraphQL do.
    entry = _HERE  # Where its client was entered, as seen from `begin`.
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

    @property
    def has_failed(self) -> bool:
        """As its tool saw it."""
        return self.fate not in (Fate.LANDED, None)

    def update_fate(self) -> None:
        if self.look_again is not None:
            self.look_again(self)

    def repeats(self, earlier: "Write") -> bool:
        """Whether the two together can have only one effect."""
        has_same_key = self.key is not None and self.key == earlier.key
        return has_same_key or (self.is_idempotent and earlier.is_idempotent)


class Sabotage(Protocol):
    def before_write(self, write: Write, is_http: bool) -> None: ...

    def loses_reply(self) -> bool: ...


class Writes:
    is_open = True
    has_other_effects = False  # A process, a file or a socket that nothing watches.
    sabotage: Sabotage | None = None
    was_stopped_from_starting_over = False
    round_aiohttp: Callable[..., Any] | None = None  # How a ready policy marks its requests.
    _has_repeated_a_read = False

    def __init__(self, reads: Sequence[str], holds_back: bool) -> None:
        self.all: list[Write] = []
        self.notes: dict[Hashable, object] = {}  # For a watcher's own use.
        self.threads: set[int] = set()  # Those that the attempt has started, while they run.
        self.jobs: dict[int, ThreadJob] = {}  # By the thread that is at work on each.
        # By its path, each read whose last try failed, with the number of writes before its first.
        self.failing_reads: dict[str, int] = {}
        self._first_with: dict[int, Write | None] = {}  # By content. `None` once it is a habit.
        self._reads, self.holds_back = reads, holds_back
        self._doubtful: dict[Hashable, dict[Write, None]] = {}

    def counts(self, write: Write) -> bool:
        """Whether it is the tool's own, and was not declared a read."""
        return not (self._is_declared(write) or BYSTANDERS.are_calling())

    def begin(self, write: Write, is_http: bool = False) -> Write | None:
        """Note a write that is about to be sent. `None` means that it is none of our business.

        An HTTP write must get its fate from `end`, so that thousands under way cost nothing here.
        """
        if (self._reads and self._is_declared(write)) or BYSTANDERS.are_calling(write.entry):
            return None
        if self._doubtful:
            self.hold_back(write)
        if write.content is not None and self.holds_back:
            if self.jobs:
                write.job = self.jobs.get(threading.get_ident())
            first = self._first_with.setdefault(write.content, write)
            if first is not None and first is not write:
                self._heed_repeat(first, write)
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
                    raise self._held_back(
                        "A request got no clear reply, so its retry was held back."
                    )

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

    def end_read(self, path: str, has_failed: bool) -> None:
        if not has_failed:
            self.failing_reads.pop(path, None)
        elif not BYSTANDERS.are_calling():
            self.failing_reads.setdefault(path, len(self.all))

    def had_no_effect(self) -> bool | None:
        """For `unsent`. `None` means that the watchers cannot say."""
        if not self.all:  # Some services write on a GET, and its client may have retried that.
            return False if self._has_repeated_a_read else None
        return not self.has_other_effects and all(write.did_nothing for write in self.settled())

    def settled(self) -> list[Write]:
        """Each write as it stands. A retry that landed closes the unknown that it repeated."""
        writes, landed = list(self.all), {}
        for write in writes:
            write.update_fate()
        for write in reversed(writes):
            if write.fate is Fate.LANDED or write.finds_it_done:
                landed[write.target, write.key] = write
            elif write.fate is Fate.UNKNOWN:
                retry = landed.get((write.target, write.key))
                write.fate = Fate.LANDED if retry and retry.repeats(write) else Fate.UNKNOWN
        return writes

    def _heed_repeat(self, first: Write, write: Write) -> None:
        assert write.content is not None
        if is_starting_over(self, first, write):
            self.was_stopped_from_starting_over = True
            raise self._held_back(
                "The tool began again after a failure, so its retry was held back."
            )
        self._first_with[write.content] = write if first.has_failed else None

    def _held_back(self, why: str) -> HeldBack:
        kind = HeldBackInThread if threading.get_ident() in self.threads else HeldBack
        return kind(why)

    def _is_declared(self, write: Write) -> bool:
        request = f"{write.method} {write.host}{write.path}"
        return any(fnmatchcase(request, pattern) for pattern in self._reads)

    def _suspect(self, write: Write) -> None:
        self._doubtful.setdefault(write.target, {})[write] = None

    def _in_doubt(self, target: Hashable) -> list[Write]:
        """Those that are unknown or under way. The rest are dropped, to keep a batch quick."""
        earlier = self._doubtful[target]
        for write in list(earlier):
            write.update_fate()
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
