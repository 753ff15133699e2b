"""The words of each error: a message for the model, and a note for the developer."""

from trueact._core.errors import (
    ConfigError,
    Conflicted,
    InDoubt,
    KeyConflict,
    LedgerError,
    NotApplied,
    PartlyApplied,
    Refused,
    TrueactError,
)
from trueact._engine.outcomes import Answer, Repeat, Why

_SETTLE_BY_HAND = "`trueact calls resolve {id} --applied | --absent --reason TEXT`"

FAILURES: dict[Answer, tuple[type[TrueactError], str, str]] = {
    Answer.IN_DOUBT: (
        InDoubt,
        "{tool} may or may not have taken effect: {why}{detail}. Do not say that it worked, and do"
        " not try it another way. Repeating the call with exactly the same arguments is safe and"
        " checks again; otherwise tell the user that the outcome is unknown.",
        "{remedy} To settle this call: `trueact calls verify {id} --app MODULE`, or "
        + _SETTLE_BY_HAND
        + ".",
    ),
    Answer.NOT_APPLIED: (
        NotApplied,
        "{tool} answered as if it had worked, but a check found no effect. Do not say that it"
        " worked. Repeat the call with the same arguments, or tell the user that it failed.",
        "If the effect does exist, the postcondition is wrong or settle is too short. To resend"
        " in this case automatically, use Retry(on_silent=True).",
    ),
    Answer.PARTLY_APPLIED: (
        PartlyApplied,
        "{tool} took effect only in part{detail}. Do not say that it worked, and do not start"
        " again another way. Repeat the call with the same arguments to check again, or tell the"
        " user what is missing.",
        "With repair=... and settle=..., Trueact finishes a partial effect. By hand: "
        + _SETTLE_BY_HAND
        + ".",
    ),
    Answer.CONFLICTED: (
        Conflicted,
        "{tool} ran into a conflict{detail}. Its effect may exist, perhaps twice, or may have been"
        " overwritten. Do not repeat it; tell the user, since a person needs to look.",
        "Once it is put right: " + _SETTLE_BY_HAND + ".",
    ),
    Answer.KEY_CONFLICT: (
        KeyConflict,
        "{tool} was already called for this key with other arguments, and that call {fate}."
        " Nothing was sent this time. Do not change the key to get around this; repeat the earlier"
        " call to learn its outcome, or tell the user.",
        "If the arguments that differ do not matter, list them in Key(..., ignore=...). See"
        " `trueact calls show {id}`.",
    ),
    Answer.MAYBE_REWORDED: (
        Refused,
        "{tool} was not run, because an earlier call to it with other arguments may have taken"
        " effect and this one could duplicate it. Repeat that earlier call with exactly its"
        " arguments to check it, or tell the user that its outcome is unknown.",
        "A call goes ahead if an id, address or path differs. A business key (key=...) says"
        " exactly which are unrelated. To settle the earlier call:"
        " `trueact calls verify {id} --app MODULE`, or " + _SETTLE_BY_HAND + ".",
    ),
    Answer.TOOL_PAUSED: (
        Refused,
        "{tool} was not run, because an operator has paused it. Do not try it another way; tell"
        " the user that it is unavailable for now.",
        "`trueact resume TOOL` lifts the pause.",
    ),
    Answer.SAGA_OVER: (
        Refused,
        "{tool} was not run, because the steps before it are being undone.",
        "Its saga has failed, or its process was silent for so long that it was taken for dead.",
    ),
    Answer.OTHER_OBJECT: (
        ConfigError,
        "{tool} was not run: an object or closure that may be for another account made the same"
        " call, and the ledger cannot tell them apart. Give each a `trueact_id` attribute that"
        " names its account or target.",
        "",
    ),
    Answer.OTHER_USER: (
        ConfigError,
        "{tool} was not run: its key was already used in another conversation or for another user,"
        " so that call may be someone else's. Do not say that it worked.",
        "The tool takes injected context, and no tenant is set. If each user has keys of their own,"
        " put the user in the key or open trueact.run(tenant=...). If all users share them, call"
        " trueact.configure(tenant=...).",
    ),
    Answer.LEDGER_DOWN: (
        LedgerError,
        "{tool} was not sent, because the record of calls is unavailable. Try the same call again"
        " later, or tell the user that it could not be done. {cause}",
        "Check TRUEACT_LEDGER.",
    ),
}
DOUBTS: dict[Why | None, tuple[str, str]] = {
    None: ("", ""),
    Why.NO_POSTCONDITION: (
        "no clear reply came, and there is no way to check",
        "A postcondition=... that works without `result` would let Trueact find out.",
    ),
    Why.NO_SETTLE: (
        "it has not shown yet, and with no `settle` time it still could",
        "Set settle=... to the longest that this write takes to show, so that absence is final.",
    ),
    Why.UNREADABLE: ("the check could not tell", "See why the postcondition gave no answer."),
    Why.NO_VERDICT: (
        "the check did not find it, and did not rule it out",
        "The postcondition returned None or an empty value. Return False for `absent`.",
    ),
    Why.HELD_BEFORE: (
        "it did not finish cleanly, and the check may have already held before it was sent",
        "A postcondition that finds current().key, or compares with before=..., can tell. If a"
        ' repeat is harmless, say kind="idempotent".',
    ),
    Why.OLDER_EFFECT: (
        "it failed earlier, and the matching effect that exists may not be its own",
        "A postcondition that finds current().key and returns Applied(result) can tell.",
    ),
    Why.DEADLINE: (
        "time ran out before a check could tell",
        "Retry(deadline=...) must leave room for settle.",
    ),
    Why.STILL_RUNNING: (
        "it is still running",
        "Its outcome is recorded when it ends. Retry(deadline=...) bounds the wait.",
    ),
    Why.EXHAUSTED: (
        "no attempt got a clear reply",
        "Retry(attempts=...) sets how often it is resent.",
    ),
    Why.MAYBE_UNDONE: (
        "its outcome was not recorded, and a later call may have undone it",
        "The postcondition cannot tell that from a call that never landed.",
    ),
    Why.BEING_UNDONE: (
        "it was done earlier, and undoing it has begun and is not known to have worked",
        "It can run again once it is undone.",
    ),
    Why.ANOTHERS_CALL: (
        "the same call was made earlier, and its outcome is unknown, so nothing was sent now",
        "If that was for another customer, keep them apart with trueact.run(tenant=...).",
    ),
}
_MEANT = "If each such call is meant, say key=Key(scope='call')."
_RELEASE = "To let it be sent again: `trueact calls release {id} --reason TEXT`."
# What the model is told of the earlier call, and the note for the developer.
REPEATS = {
    Repeat.CAME_BETWEEN: (
        ", and other things have happened since",
        f"A postcondition with settle=... would tell whether its effect is still there. {_MEANT}"
        " To retry a whole job, enter its trueact.run(id) again.",
    ),
    Repeat.OTHER_SCOPE: (", by another agent or branch", _MEANT),
    Repeat.OTHER_TOPIC: (
        ", when an id in its context was another",
        f"If that id says what the call is about, make it an argument. {_MEANT}",
    ),
    Repeat.OTHER_SECRET: (
        ", with another secret",
        "If that secret does not matter, list it in Key(ignore=...).",
    ),
    Repeat.GENERATED: (
        ", with another generated id or time",
        f"If that makes no new call, list it in Key(ignore=...). {_MEANT}",
    ),
    Repeat.BEFORE_ITS_STEP: (
        ", before the call that it was now to undo",
        "Give an undo no business key, or one that names what it undoes, such as its result.",
    ),
    Repeat.LONG_AGO: (", for an older request", "The next run that makes this call will send it."),
    Repeat.GONE: (", under the same key, and its effect is no longer there", _RELEASE),
    Repeat.USED_AND_GONE: (
        ", and its effect seems to be gone",
        f"It may have been rolled back, or used up by a later step. {_RELEASE}",
    ),
    Repeat.OTHER_CONVERSATION: (
        ", perhaps for someone else",
        "Its result is withheld, as it was made in another conversation or with no run. Its own"
        " conversation gets it by repeating the call, as does `trueact calls show {id}`. "
        + _RELEASE,
    ),
    Repeat.OTHER_THREAD: (
        ", perhaps for someone else",
        "Its result is withheld, as a plain thread may be serving another caller. To get it, use a"
        " pool, open trueact.run(...) on this thread, or start it with contextvars.copy_context().",
    ),
}
MAYBE_REPLAY = (
    "{tool} may have been done already for this request, and the record of calls is unavailable."
    " Nothing was sent now. Do not ask for it again; tell the user that the outcome is unknown."
    " {cause}"
)
WITHHELD = (
    "Its result is withheld, as it was made in another conversation and no tenant is set. To get"
    " it, open trueact.run(tenant=...), or call trueact.configure(tenant=...) if there is only one."
)
CONFIRM = (
    " If the user does want it done a second time, make exactly this call again, as the only call"
    " of your next reply."
)

UNFINISHED = ("it stopped after a request that may have gone through", "")
NOT_COVERED = (
    "it did not finish cleanly, and it is not safe to send it again",
    "Its ready policy does not cover another thing that it did, or never saw its service, or the"
    " key is too old. Make each other effect a step of its own.",
)
AFTER_A_WRITE = (
    "it failed after one of its requests had gone through, and there is no way to check",
    "If that request only reads, say so with watch=Watch(reads=[...]). If it writes, a"
    " postcondition=... would let Trueact find out.",
)
