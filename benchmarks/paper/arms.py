"""Four ways to make one write. Those that check share one postcondition and one repair."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from benchmarks.paper.service import (
    LATEST_COMMIT,
    LONGEST_LAG,
    ServerError,
    Service,
    VersionConflict,
    World,
)
from trueact import Applied, Partial, current, verified

ATTEMPTS, BACK_OFF = 3, 1.0
SETTLE = 2 * (LATEST_COMMIT + LONGEST_LAG)  # As docs/postconditions.md advises.
DONE = "Done."
FAILURES = (TimeoutError, ServerError, VersionConflict)

service: ContextVar[Service] = ContextVar("service")
Tool = Callable[[str], str]


class NotConfirmed(Exception):
    pass


def send(key: str) -> str:
    service.get().write(service.get().world.task.effects, key)
    return DONE


def postcondition() -> Applied | Partial | bool:
    missing = service.get().read_missing()
    if missing == service.get().world.task.effects:
        return False
    return Partial(f"no {missing[0]}") if missing else Applied(DONE)


def repair(key: str) -> None:
    if missing := service.get().read_missing():
        service.get().write(missing, key)


# Outside Trueact the record's id is the key, so it survives the model's repeats too.


def blind_retry(world: World, wait: float) -> Tool:
    def tool(record: str) -> str:
        for attempt in range(ATTEMPTS - 1):
            with contextlib.suppress(*FAILURES):
                return send(record)
            service.get().clock.sleep(wait * 2**attempt)
        return send(record)

    return tool


def check_then_retry(world: World, wait: float, attempts: int = ATTEMPTS) -> Tool:
    def tool(record: str) -> str:
        found, left = False, {send: attempts, repair: attempts}  # As many of each as Trueact.
        while left[write := repair if found else send]:
            left[write] -= 1
            found = _write_and_check(write, record, wait)
            if isinstance(found, Applied):
                return found.result
        raise NotConfirmed("a check found that it did not go through")

    return tool


def verify_only(world: World, wait: float) -> Tool:
    return check_then_retry(world, wait, attempts=1)


def _write_and_check(write: Callable[[str], object], key: str, wait: float):
    """An OK that a read confirms costs no wait. Anything else gets one check after `wait`."""
    try:
        write(key)
        if isinstance(found := postcondition(), Applied):
            return found
    except VersionConflict:
        wait = min(wait, BACK_OFF)  # Like Trueact, it knows that nothing was written.
    except FAILURES:
        pass
    service.get().clock.sleep(wait)
    return postcondition()


def with_trueact(world: World, wait: float | None) -> Tool:
    @verified(
        name=f"paper.{world.task.name}",
        postcondition=postcondition,
        repair=lambda: repair(current().key),
        settle=wait,
        kind="keyed" if world.honours_keys else "write",
        no_effect=VersionConflict,
    )
    def tool(record: str) -> str:
        return send(current().key)

    return tool


@dataclass(frozen=True)
class Arm:
    name: str
    build: Callable[..., Tool]
    wait: float | None  # Trueact's `settle`, or another arm's back-off.


BLIND = Arm("Blind retry", blind_retry, BACK_OFF)
WRAPPER = Arm("Check, then retry", check_then_retry, BACK_OFF)
VERIFY_ONLY = Arm("Verify only", verify_only, BACK_OFF)
TRUEACT = Arm("Trueact", with_trueact, SETTLE)
ARMS = (BLIND, WRAPPER, VERIFY_ONLY, TRUEACT)
