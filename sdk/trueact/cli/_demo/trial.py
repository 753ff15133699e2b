"""Doing the work both ways, and judging each call by what the service holds afterwards."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import trueact
from trueact.cli._demo import tools
from trueact.cli._demo.service import Service, serving
from trueact.cli._demo.tools import Writes

CUSTOMERS = [f"customer-{number}" for number in range(1, 21)]
_STAGGER = 0.02

Tool = Callable[[int, Writes], list[int]]


@dataclass(frozen=True)
class Call:
    """`answer` is what the caller got: the new rows' ids, or an error."""

    service: Service
    writes: Writes
    answer: list[int] | Exception

    @property
    def duplicates(self) -> int:
        return sum(len(self.service.rows[path][1:]) for path in self.writes)

    @property
    def is_done_right(self) -> bool:
        return self._claims_success and self._is_whole and not self.duplicates

    @property
    def is_false_success(self) -> bool:
        return self._claims_success and not self._is_whole

    @property
    def is_in_doubt(self) -> bool:
        """The service left a write unanswered and was never asked again, or Trueact says so."""
        return isinstance(self.answer, trueact.InDoubt) or any(
            map(self._ends_unanswered, self.writes)
        )

    @property
    def is_reported_failure(self) -> bool:
        return not self._claims_success and not self.is_in_doubt

    @property
    def _claims_success(self) -> bool:
        return not isinstance(self.answer, Exception)

    @property
    def _is_whole(self) -> bool:
        return all(
            any(row.lines == lines for row in self.service.rows[path])
            for path, lines in self.writes.items()
        )

    def _ends_unanswered(self, path: str) -> bool:
        kinds = [event.kind for event in self.service.history(path)]
        return [kind for kind in kinds if kind in ("write", "reply", "lookup")][-1:] == ["write"]


def compare(seed: int, *arms: Tool) -> list[list[Call]]:
    """The calls of each arm. Each has a service of its own, and all the calls run at once."""
    work = [job(customer) for customer in CUSTOMERS for job in (tools.onboarding, tools.invoicing)]
    with contextlib.ExitStack() as stack:
        services = [stack.enter_context(serving(seed)) for _ in arms]
        started: list[list[Future[Call]]] = [[] for _ in arms]
        for writes in work:
            for tool, service, calls in zip(arms, services, started, strict=True):
                calls.append(_start(tool, service, writes))
            time.sleep(_STAGGER)
        return [[call.result() for call in calls] for calls in started]


def _start(tool: Tool, service: Service, writes: Writes) -> Future[Call]:
    ended: Future[Call] = Future()

    def call() -> None:
        try:
            with trueact.run():
                ended.set_result(Call(service, writes, tool(service.port, writes)))
        except (OSError, trueact.TrueactError) as error:
            ended.set_result(Call(service, writes, error))
        except BaseException as bug:
            ended.set_exception(bug)

    threading.Thread(target=call, daemon=True).start()  # A pool would hold up Ctrl-C.
    return ended
