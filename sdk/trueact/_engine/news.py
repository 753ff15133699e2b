"""A user who was left in doubt about a call hears how it ended in their next run."""

from dataclasses import replace
from typing import TYPE_CHECKING

from trueact._core.errors import TrueactError
from trueact._core.limits import MAX_HISTORY
from trueact._core.logs import log
from trueact._core.settings import settings
from trueact._engine import paused
from trueact._engine.outcomes import Call, Fate
from trueact._engine.tool import label_of
from trueact._ledger.record import Record, State, news_hold

if TYPE_CHECKING:
    from trueact._engine.run import Run

_FATES: dict[State, Fate] = {State.APPLIED: "applied", State.UNDONE: "undone"}


def of(run: "Run") -> list[Call]:
    """The ledger is asked once. A call that this run has met speaks for itself."""
    if run._given_conversation is None:
        return []
    if run._news is None:
        run._news = _read(run)
    met = {call.reference for call in run.calls}
    return [
        Call(
            tool=label_of(each.tool),
            outcome=None,
            effect="applied" if each.state is State.APPLIED else "absent",
            reference=each.id,
            _title=run._title_of(each.tool),
            _fate=_FATES.get(each.state),
        )
        for each in sorted(run._news, key=lambda each: each.began_at)
        if each.id not in met
    ]


def note_told(run: "Run") -> None:
    """If this is lost, the user only hears it twice."""
    told, run._news = run._news or [], [] if run._news is not None else None
    try:
        for record in told:
            if (ledger := paused.ledger_in_use()) is not None:
                ledger.write(replace(record, is_news=False), durable=False, whole=False)
    except TrueactError as error:
        log("warning", "trueact.news_failed", problem=str(error))


def _read(run: "Run") -> list[Record]:
    try:
        if (ledger := paused.ledger_in_use()) is None:
            return []
        in_force = settings()
        hold = news_hold(in_force.namespace, run.tenant or in_force.tenant, run.conversation)
        return list(ledger.holders(hold, MAX_HISTORY).records)
    except TrueactError as error:  # It keeps until the run after.
        log("warning", "trueact.news_failed", problem=str(error))
        return []
