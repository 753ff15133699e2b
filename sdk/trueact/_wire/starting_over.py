"""Whether a tool that repeats a write is starting over, or means it twice.

It charges a card, fails to send the receipt, and its loop charges again. On the wire that differs
from a batch in one way: something has failed in between. With no failure, nothing is stopped.

Databases are left out, as tools keep their own books there at each try.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trueact._values.names import has_word

if TYPE_CHECKING:
    from trueact._wire.writes import Write, Writes

_LONGEST_TRY = 100  # In writes. So that a long batch stays quick.
# What each try may well do. The first words count anywhere in a path, and the rest at its end.
_SETTING_UP = "auth oauth login logon signin lock locks lease leases"
_HARMLESS = """session sessions sign token tokens refresh connect handshake credentials
    log logs audit attempts metric metrics telemetry status poll progress heartbeat ping typing
    lookup validate check preview quote estimate update upsert set receive pull dequeue next"""
# Slack's way into a channel, and Stripe's update of an object.
_REPEATABLE = re.compile(r"/conversations\.(?:open|join)$|^/v1/\w+/[a-z]+_[a-z]*[A-Z\d]\w*$")
_CLEANING_UP = "cancel refund refunds void reverse release rollback abort stop close delete"
_ID = re.compile(r"/[^/]*\d[^/]*")


def is_starting_over(writes: "Writes", first: "Write", again: "Write") -> bool:
    """`again` has the content of `first`, which nothing has repeated so far."""
    if again.method not in ("POST", "MAIL", "RPC") or again.repeats(first):
        return False
    recent = writes.all[-_LONGEST_TRY:]
    for write in recent:
        write.update_fate()
    if first not in recent or first.has_failed or _is_routine(first.path):
        return False
    place = recent.index(first)
    before, since = recent[:place], recent[place + 1 :]
    begun = len(writes.all) - len(since)
    failures = [at - begun for at in writes.failing_reads.copy().values() if at >= begun]
    failures += _left_failed(since, before)
    if not (failures or _was_given_up(first, again)):
        return False
    return not any(_takes_back(write, first) for write in since[min(failures, default=0) :])


def _is_routine(path: str) -> bool:
    last = _ID.sub("", path).rstrip("/").rpartition("/")[2]
    is_named = has_word(path, _SETTING_UP) or has_word(last, _HARMLESS)
    return is_named or _REPEATABLE.search(path) is not None


def _left_failed(since: list["Write"], before: list["Write"]) -> Iterator[int]:
    """The places of those that failed against the tool's hopes, and that no later try made good."""
    # What was failing already did not end this try: the write may be the alert about it.
    excused = {(each.method, each.host, each.content) for each in before if each.has_failed}
    for at, write in reversed(list(enumerate(since))):
        request = write.method, write.host, write.content
        if not write.has_failed:
            excused |= {request, (write.method, write.host, None)}
        elif not (write.may_be_expected or write.is_redirected or request in excused):
            yield at


def _was_given_up(first: "Write", again: "Write") -> bool:
    """A job that was in line already is no retry of it."""
    left_at = first.job.left_at if first.job else None
    return left_at is not None and (again.job is None or again.job.asked_at > left_at)


def _takes_back(write: "Write", first: "Write") -> bool:
    is_an_undo = write.method == "DELETE" or has_word(write.path.rpartition("/")[2], _CLEANING_UP)
    is_beside_it = write.host == first.host and not _is_routine(write.path)
    return is_an_undo and is_beside_it and not write.has_failed
