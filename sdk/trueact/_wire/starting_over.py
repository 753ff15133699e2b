"""Whether a tool that repeats a write is starting over, or means it twice.

It charges a card, fails to send the receipt, and its loop charges again. On the wire that differs
from a batch in one way: another request has failed in between. With no failure, nothing is stopped.
"""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trueact._values.names import has_word

if TYPE_CHECKING:
    from trueact._wire.writes import Write, Writes

_LONGEST_TRY = 100  # In writes. So that a long batch stays quick.
# What tools do at the top of each try, wherever in an address it stands, and then at its end.
_SETTING_UP = "auth oauth login logon signin lock locks lease leases"
_HARMLESS = """session sessions sign token tokens refresh connect handshake credentials
    log logs audit attempts metric metrics telemetry status poll progress heartbeat ping typing
    lookup validate check preview quote estimate update upsert set"""
_CLEANING_UP = "cancel refund refunds void reverse release rollback abort stop close delete"
_ID = re.compile(r"/[^/]*\d[^/]*")


def is_starting_over(writes: "Writes", first: "Write", again: "Write") -> bool:
    """`again` has the content of `first`, which nothing has repeated so far."""
    if again.method in ("PATCH", "PUT", "DELETE") or again.repeats(first):
        return False
    if again.method in ("POST", "RPC") and is_routine(again.path):
        return False
    recent = writes.all[-_LONGEST_TRY:]
    for write in recent:
        if write.look_again is not None:
            write.look_again(write)
    if first not in recent or first.has_failed:
        return False
    place = recent.index(first)
    before, since = recent[:place], recent[place + 1 :]
    begun = len(writes.all) - len(since)
    failures = [at - begun for at in writes.failing_reads.copy().values() if at >= begun]
    failures += _left_failed(since, before)
    if not (failures or writes.has_given_up):
        return False
    return not any(_takes_back(write, first) for write in since[min(failures, default=0) :])


@functools.lru_cache(256)
def is_routine(name: str) -> bool:
    """Whether an address, a table or a queue is of a kind that each try may well write to."""
    last = _ID.sub("", name).rstrip("/").rpartition("/")[2]
    return has_word(name, _SETTING_UP) or has_word(last, _HARMLESS)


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


def _takes_back(write: "Write", first: "Write") -> bool:
    if write.host != first.host or write.has_failed:
        return False
    if write.method == "COMMIT":
        return write.content is None  # It added no rows, so it may have deleted them.
    return write.method == "DELETE" or has_word(write.path.rpartition("/")[2], _CLEANING_UP)
