"""Which of a call's writes a request is: a new one, or another try of an earlier one.

Each write has a *place*, and each place has a key. Places are kept in the call's record, and one is
on disk before its request leaves, so a body that runs again after a crash comes to the same keys.
A request finds its place by its content, since threads and tasks need not keep their order.
The ledger gets a place's key, a short digest and its address, and no content or credential.
"""

import hashlib
import re
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from trueact._ledger.record import Record
from trueact._values.codec import decode, encode
from trueact._wire.writes import Fate, Write

_NAME = "wire.places"
_RANDOM = re.compile(r"(?i)[\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12}")
_TIME = re.compile(rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:[+-]\d\d:?\d\d)?")
_JUST_NOW = 120.0  # Seconds.
_DIGITS = 10


class Wish(NamedTuple):
    """A write, as its service describes it."""

    content: bytes  # The same in each try. Only a short digest of it is stored.
    address: str = ""  # Where to look for it. This is stored, so it holds no credential.
    given: str | None = None  # The key that it came with.
    is_users: bool = False  # Or else its client made that key up.
    may_be_dated: bool = (
        False  # It may say when it was written, and be the same write all the same.
    )


@dataclass(eq=False)
class Place:
    key: str
    digest: str  # Of its content, and then of that without the time of writing.
    address: str
    since: float = 0.0  # How old the call was when it was first sent.
    is_doubted: bool = False  # An earlier attempt may have landed it.
    is_awaited: bool = False  # And this attempt has yet to come to it.
    is_taken: bool = False  # A request for it is being made ready.
    is_passed_over: bool = False  # It followed a failure, or its own was followed by a new write.
    given: str | None = None
    tries: list[Write] = field(default_factory=list)

    @property
    def fate(self) -> Fate | None:
        """Of its last try in this attempt."""
        for write in self.tries:
            write.update_fate()
        return self.tries[-1].fate if self.tries else Fate.UNSENT

    @property
    def may_have_landed(self) -> bool:
        has_failed = self.fate in (Fate.UNSENT, Fate.REJECTED)
        return self.is_doubted or not (has_failed and all(w.did_nothing for w in self.tries))

    @property
    def is_refused(self) -> bool:
        """A provider may keep the refusal under the key, so the next try needs another."""
        return self.fate is Fate.REJECTED and not self.may_have_landed

    @property
    def wants_a_try(self) -> bool:
        return not (self.is_taken or self.is_refused or self.fate in (Fate.LANDED, None))

    @property
    def is_unanswered(self) -> bool:
        """An earlier attempt may have landed it, and this one has yet to find out."""
        was_turned_away = bool(self.tries) and self.fate in (Fate.UNSENT, Fate.REJECTED)
        return self.is_awaited or (self.is_doubted and was_turned_away)

    def stored(self) -> list[object]:
        """With no digest, the same write counts as a new one in the next attempt.

        One that was passed over may stand for another, and must not be sent while that is in doubt.
        """
        is_doubted = self.is_taken or self.may_have_landed
        is_spent = not is_doubted and (self.is_refused or self.is_passed_over)
        return [self.key, "" if is_spent else self.digest, self.address, self.since, is_doubted]

    def note_try(self, fate: Fate) -> None:
        """One that no watcher has seen as such."""
        write = Write("POST", "")
        write.fate = fate
        self.tries.append(write)


class Places:
    is_exposed = False  # The call may have done something that no key or marker covers.
    has_seen_service = False

    def __init__(self, record: Record) -> None:
        self._call_key = record.key
        self.all: list[Place] = []
        if text := record.footprint.get(_NAME):
            self.is_exposed, self.has_seen_service, stored = decode(text)
            for key, digest, address, since, is_doubted in stored:
                # A repair makes writes of its own, and need not come to the body's.
                is_awaited = is_doubted and not record.partial
                self.all.append(Place(key, digest, address, since, is_doubted, is_awaited))

    def put_in(self, record: Record) -> None:
        places = [place.stored() for place in self.all]
        text = encode([self.is_exposed, self.has_seen_service, places])
        record.footprint = record.footprint | {_NAME: text}

    @property
    def awaited(self) -> list[Place]:
        return [place for place in self.all if place.is_unanswered]

    def earlier(self, wish: Wish) -> Place | None:
        """The place of which this is another try."""
        digest = self._digest(wish)
        for place in self.all if wish.given else ():
            if wish.given == place.key or (wish.given, digest) == (place.given, place.digest):
                return place
        tried = [place for place in self.all if place.wants_a_try]
        alike = [place for place in tried if place.digest[:_DIGITS] == digest[:_DIGITS]]
        # Within one attempt, another time means another write.
        alike = alike or [
            p for p in tried if p.is_awaited and p.digest[_DIGITS:] == digest[_DIGITS:]
        ]
        if wish.given and wish.is_users:
            # Another key may mean another write. Only a body that runs again must draw a new one.
            is_drawn = _RANDOM.search(wish.given) is not None
            alike = [p for p in alike if not p.may_have_landed or (p.is_awaited and is_drawn)]
        return max(alike, key=lambda place: place.may_have_landed, default=None)

    def take(self, wish: Wish, age: float) -> Place | None:
        """`None` if this may be an awaited write in other words, or something in its stead."""
        place = self.earlier(wish)
        if place is None:
            if self.awaited:
                return None
            for each in self.all:
                each.is_passed_over |= not (each.is_taken or each.may_have_landed)
            seed = hashlib.sha256(f"{self._call_key}/{len(self.all)}".encode()).digest()
            place = Place(str(uuid.UUID(bytes=seed[:16], version=4)), "", wish.address)
            place.is_passed_over = any(each.fate is Fate.UNKNOWN for each in self.all)
            self.all.append(place)
        # Once it may have landed its key stays, as the user's may be a new one each time.
        if not (place.is_taken or place.may_have_landed):
            place.key = wish.given if wish.given and wish.is_users else place.key
            place.digest, place.since = self._digest(wish), age
        elif wish.may_be_dated and place.is_awaited:  # So that its retry finds it.
            place.digest = self._digest(wish)
        place.is_taken, place.is_awaited, place.given = True, False, wish.given
        return place

    def _digest(self, wish: Wish) -> str:
        undated = _TIME.sub(_unless_now, wish.content) if wish.may_be_dated else wish.content
        return "".join(
            hashlib.sha256(self._call_key.encode() + each).hexdigest()[:_DIGITS]
            for each in (wish.content, undated)
        )


def marked_nothing(record: Record) -> bool:
    """Whether the call was made under a ready policy, and none of its requests got a place."""
    return _NAME in record.footprint and not Places(record).all


def _unless_now(found: re.Match[bytes]) -> bytes:
    """Any other time, such as a booking's, is a part of what is asked for."""
    try:
        said = datetime.fromisoformat(found[0].decode())
        readings = said.timestamp(), said.replace(tzinfo=said.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, OSError):
        return found[0]
    return b"" if any(abs(each - time.time()) < _JUST_NOW for each in readings) else found[0]
