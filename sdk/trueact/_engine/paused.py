"""A run that waits for a person may wait for weeks, and go on in another process.

So the ledger is told to keep its calls, and what its user has yet to hear.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from trueact._core.errors import TrueactError
from trueact._core.limits import MAX_HISTORY
from trueact._core.logs import log
from trueact._core.settings import settings
from trueact._engine import registry
from trueact._engine.flaws import Flaw
from trueact._engine.identity import conversation_hash, rewording_hold_of
from trueact._engine.notices import fate_of
from trueact._engine.outcomes import EFFECTS, Call
from trueact._engine.tool import label_of
from trueact._ledger.interface import Ledger
from trueact._ledger.pauses_and_reviews import PausedRun
from trueact._ledger.record import DONE, Record, State
from trueact._ledger.urls import current_ledger, ledgers

if TYPE_CHECKING:
    from trueact._engine.claim import Claim
    from trueact._engine.context import Order
    from trueact._engine.run import Run

Untold = tuple[list[Call], list[Flaw]]


def note(run: "Run", is_paused: bool) -> None:
    """The run has just paused, or has ended."""
    order = run._order
    untold = _untold(run) if is_paused else ([], [])
    if is_paused and not (order.has_calls or any(untold)):
        return
    if not is_paused and not (order.is_resumed or len(order.passes) > 1):
        return
    try:
        if (ledger := ledger_in_use()) is None:
            return
        mark_id = mark_id_of(run, run.id)
        found = ledger.read(mark_id).found
        if is_paused:
            mark = PausedRun(mark_id, found.version if found else 0, namespace=settings().namespace)
            mark.offers, mark.looping = dict(order.offers), set(order.looping)
            mark.untold = TypeAdapter(Untold).dump_json(untold).decode() if any(untold) else ""
            ledger.write(mark, durable=True)
        elif found is not None:
            ledger.delete(found)
    except TrueactError as error:  # Raising would lose the framework's pause.
        log("error", "trueact.pause_not_recorded", run=run.id, problem=str(error))


async def recall(claim: "Claim", order: "Order") -> None:
    """A resumed pass learns whether it follows a pause or a crash, and what the model had done."""
    found = (await claim.read(PausedRun.id_of(claim.identity.draft))).found
    order.was_paused = isinstance(found, PausedRun)
    if isinstance(found, PausedRun):
        order.offers = found.offers | order.offers
        order.looping |= found.looping


def recall_untold(run: "Run", run_id: str, title_of: Callable[[str], str | None]) -> Untold | None:
    """What had gone wrong in that run of this conversation, as the ledger has it now."""
    if (ledger := ledger_in_use()) is None:
        return None
    mark = ledger.read(mark_id_of(run, run_id)).found
    stored = mark.untold if isinstance(mark, PausedRun) else ""
    calls, flaws = TypeAdapter(Untold).validate_json(stored) if stored else ([], [])
    # A crash leaves no mark, and then there are only the calls' own records.
    known = {call.reference for call in calls}
    for record in reversed(recent_calls(run)):
        if record.run == run_id and record.id not in known and _is_failure(record):
            tool, title = label_of(record.tool), title_of(record.tool)
            entry = Call(tool=tool, outcome="reported", effect="unknown", reference=record.id)
            calls.append(replace(entry, _title=title))
    return [_as_it_is_now(call, ledger) for call in calls], flaws


def abandon(run: "Run", run_id: str | None, askers: Collection[str]) -> None:
    """A new message has taken the place of that run's resume, and those askers' results are gone.

    Nobody has learned of their calls, so a repeat must adopt them and not be sent as a new one.
    """
    if (ledger := ledger_in_use()) is None:
        return
    for record in recent_calls(run) if askers else ():
        is_unheard = bool(record.call_ids) and set(record.call_ids) <= set(askers)
        if is_unheard and record.state in DONE and record.caller_told:
            untold = replace(record, caller_told=False, was_left=True)
            if not record.permanent:
                untold.rewording_holds = (rewording_hold_of(record),)
            ledger.write(untold, durable=True, whole=False)
    if run_id is not None and (mark := ledger.read(mark_id_of(run, run_id)).found):
        ledger.delete(mark)


def recent_calls(run: "Run | None") -> list[Record]:
    """The last calls of the run's conversation, newest first."""
    if run is None or (ledger := ledger_in_use()) is None:
        return []
    name = conversation_hash(settings().namespace, run.tenant, run.conversation)
    return list(ledger.recent(name, MAX_HISTORY).records)


def is_noted(run: "Run", run_id: str) -> bool:
    """Whether that run of this conversation waits for a person."""
    return (ledger := ledger_in_use()) is not None and bool(
        ledger.read(mark_id_of(run, run_id)).found
    )


def _untold(run: "Run") -> Untold:
    """With one success of each tool that has failed, which changes what is said of that."""
    failures = list(run._unrecovered().values())
    tools = {call.tool for call in failures}
    worked = {c.tool: c for c in run.calls if c.outcome == "success" and not c._is_once}
    calls = [call for tool, call in worked.items() if tool in tools] + failures
    return calls, run._flaws.lasting()


def _as_it_is_now(call: Call, ledger: Ledger) -> Call:
    """Someone may have settled it meanwhile."""
    reference = call._in_the_way or call.reference
    is_open = fate_of(call) in ("unknown", "partial", "conflict")
    if not (reference and is_open and (now := ledger.read(reference).record)):
        return call
    outcome = "success" if now.state in DONE else call.outcome
    return replace(call, outcome=outcome, effect=EFFECTS.get(now.state, "unknown"), _fate=None)


def _is_failure(record: Record) -> bool:
    is_sent = record.attempts > 0 and record.state not in (State.SUSPENDED, State.ADOPTED)
    return is_sent and record.state not in DONE


def ledger_in_use() -> Ledger | None:
    """`None` where looking would only create one."""
    is_in_use = ledgers or registry.loaded_tools() or registry.policies_in_use
    is_needed = is_in_use and registry.is_any_enforced(settings().is_observing)
    return current_ledger() if is_needed else None


def mark_id_of(run: "Run", run_id: str) -> str:
    in_force = settings()
    call = Record("", namespace=in_force.namespace, run=run_id, conversation=run.conversation)
    call.tenant = run.tenant or in_force.tenant
    return PausedRun.id_of(call)
