"""One protected call, from top to bottom: identify, claim, send, check, record, answer.

It is one coroutine. A blocking runtime, an event loop or the simulator runs it.
"""

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from trueact import _failures
from trueact._core import logs
from trueact._core.settings import Settings
from trueact._engine import (
    answers,
    attempt,
    check,
    decide,
    holds,
    intent,
    lookups,
    overdue,
    precondition,
    repeat,
    salt,
)
from trueact._engine.arguments import Arguments
from trueact._engine.claim import LEAVES_DOUBT, Claim, Overtaken, Stopped
from trueact._engine.context import Steps, active_run, dispatching, loan, open_frame
from trueact._engine.decide import End, Said, Situation, Try
from trueact._engine.identity import Identity, forget_changed_traits, identify, unrecorded
from trueact._engine.outcomes import (
    EFFECTS,
    Answer,
    Attempt,
    Call,
    Delivery,
    Label,
    Outcome,
    Reading,
    Repeat,
    Seen,
    Why,
)
from trueact._engine.plugins import Interceptor, Listener, Watcher
from trueact._engine.streams import Streams
from trueact._engine.tool import Tool
from trueact._failures.conventions import is_pause
from trueact._ledger.record import DONE, UNRESOLVED, Ending, Record, State
from trueact._ledger.urls import ledgers
from trueact._runtime.runtimes import Job, Runtime


class ToolCall:
    is_enforced = True  # Or else the body runs once, as it is, and is only watched.
    is_observed = False  # It is not enforced, and its requests are judged all the same.
    is_protected = True  # Or else it has no policy, and calls inside it are not its steps.
    listeners: tuple[Listener, ...] = ()
    interceptors: tuple[Interceptor, ...] = ()
    new_watcher: "Callable[[ToolCall], Watcher] | None" = None

    frameworks_function: object = None  # The user's own, when `tool` is made from a policy.
    identity: Identity | None = None
    claim: Claim
    deadline = 0.0
    sends = repairs = 0
    key: str | None = None  # Of the last send.
    first_attempt: Attempt | None = None
    last_attempt: Attempt | None = None
    last_repair: Attempt | None = None
    cut_short: Attempt | None = None  # What was seen of an attempt that was cut off.
    steps: Steps | None = None
    streams: Streams | None = None
    check_may_use_key = False  # Its postcondition has called `current()`.
    is_whole = False  # It has finished before, so its steps are only replayed.
    is_approved_by_a_person = False  # So its precondition is asked again before it is sent.
    injected: Mapping[str, Any] = MappingProxyType({})  # What may say whom the call is for.
    former_target: str | None = None  # What format 1 had for its `trueact_id`.
    login: str | None = None  # As in `Request`.
    repeat: Repeat | None = None

    # For features to fill in
    faults: list[str] | tuple[()] = ()
    follow: "Callable[[ToolCall], None] | None" = None  # Goes on checking in the background.
    saga: str | None = None  # The id of the one that it is a step of.
    undoes: Record | None = None  # The call that it is the undo of.
    experiment: str | None = None  # Names the chaos that is on.
    trace_id: str | None = None
    is_misled = False  # The last reply looks fine, and chaos knows that it is not.
    logged_content: dict[str, Any] | None = None

    def __init__(
        self,
        tool: Tool,
        body: "functools.partial[Any]",
        instance: object,
        runtime: Runtime,
        settings: Settings,
    ) -> None:
        self.tool, self.body, self.runtime, self.settings = tool, body, runtime, settings
        self.instance = instance
        self.arguments = Arguments(tool, instance, body.args, body.keywords)
        self.is_recorded = self.is_enforced and tool.policy.kind != "read"
        self.began = runtime.clock.now()
        self.run = active_run()
        self.outer = outer = open_frame()
        # A call made by a postcondition is Trueact's business, not the agent's.
        self.is_probe = outer is not None and any(each.is_check for each in outer.lineage())
        # What the caller was handling says nothing of us.
        self.outside_error: BaseException | None = sys.exception()

    async def make(self) -> Delivery:
        for listener in self.listeners:
            listener.began()
        try:
            return await self.carry_out()
        except BaseException as error:
            self.report(self._interrupted(error), Delivery(error=error))
            raise
        finally:
            for listener in self.listeners:
                listener.left()

    async def carry_out(self) -> Delivery:
        if self.tool.key.names and self.is_recorded and self.arguments.may_have_secret_key():
            self.arguments.salt = await salt.fetch(self)
        identity = self._identify()
        has_conditions = self.interceptors or self.tool.precondition
        if has_conditions and (refusal := await precondition.refusal(self, identity.draft.id)):
            delivery = Delivery(error=refusal)
            self.report(self.entry("reported", State.FAILED, refusal), delivery)
            return delivery
        ledger = ledgers[self.settings.ledger] if self.is_recorded else None
        self.claim = Claim(identity, self.runtime, ledger)
        outcome = await self.conclude(self.tool.deadline)
        is_open = outcome.why is Why.DEADLINE or self.claim.record.pending is not None
        if is_open and self.follow and self.is_recorded and not outcome.replayed:
            self.follow(self)
        for interceptor in self.interceptors:
            outcome = await interceptor.outcome(outcome)
        delivery = self._answer(outcome)
        for interceptor in self.interceptors:
            delivery = interceptor.delivery(delivery)
        return delivery

    # 1. Identify

    def _identify(self) -> Identity:
        if not self.is_recorded:
            self.identity = unrecorded(self.tool)
            return self.identity
        outer = self.outer
        if outer is not None:
            outer.before_step()
        self.identity = identify(self)
        self.identity.draft.trace_id = self.trace_id
        if self.saga is not None:
            self.identity.draft.sagas = (self.saga,)
        if outer is not None and not outer.is_check:
            outer.steps.open.add(self.identity.draft.id)
        return self.identity

    # 2. Decide, until the call is concluded

    async def conclude(
        self, seconds: float, start: Job[Situation | Outcome] | None = None
    ) -> Outcome:
        """Find out what is to be said of the call. If cut off, let go of the claim and raise."""
        claim, clock = self.claim, self.runtime.clock
        self.deadline = clock.monotonic() + seconds
        try:
            with clock.at_work():
                outcome = await self._contend(start)
        except overdue.CallerLeft as left:
            return left.outcome
        except BaseException as cut:
            if claim.ledger is not None:
                await self.runtime.let_go(claim.abandon, not isinstance(cut, GeneratorExit))
            raise
        claim.stop_renewing()
        return outcome

    async def _contend(self, start: Job[Situation | Outcome] | None) -> Outcome:
        """Pursue the call. Whenever another record is in the way, meet that and start again."""
        claim = self.claim
        # A new call saves a round trip by taking the ledger to be empty until its claim fails.
        identity, order = claim.identity, claim.identity.order
        has_past = order is not None and (order.earlier != [] or order.is_resumed)
        may_be_known = identity.is_familiar or identity.former or identity.may_be_retry
        if start is None and (may_be_known or has_past):
            start = functools.partial(repeat.look_first, self)
        while True:
            try:
                found = claim.begin() if start is None else await start()
                return found if isinstance(found, Outcome) else await self._pursue(found)
            except Overtaken as overtaken:
                reply = overtaken.reply
            except Stopped as stopped:
                outcome = stopped.outcome
                break
            start = functools.partial(repeat.meet, self, await claim.give_way(reply))
            if not claim.is_attended:
                return self.outcome(Answer.IN_DOUBT, Why.STILL_RUNNING)
        if claim.is_armed:
            await claim.abandon(self.runtime)
        if claim.has_sent and claim.record.doubt:
            return self.outcome(Answer.IN_DOUBT, Why.EXHAUSTED)
        return outcome

    async def _pursue(self, situation: Situation) -> Outcome:
        """The loop that `decide` describes."""
        claim = self.claim
        if situation is Situation.NO_EFFECT and not claim.has_sent:
            situation = await self._send(is_repair=False)
        while True:
            reading = await check.look(self, situation)
            said = decide.said(reading, claim.record, claim.was_refuted)
            if said is Said.ABSENT:
                claim.record.doubt = claim.record.held_before = False
                claim.record.rewording_holds = ()
            first_try, otherwise = decide.next_move(situation, said)
            if first_try is not None and reading.pending is None and await self._may(first_try):
                situation = await self._send(is_repair=first_try is Try.REPAIR)
            elif isinstance(otherwise, End):
                return await self._record(otherwise, reading)
            else:
                situation = otherwise

    # 3. Claim and send

    async def _send(self, is_repair: bool) -> Situation:
        claim = self.claim
        is_first = not (is_repair or claim.has_sent)
        if is_first and claim.taken_over is not None:
            await holds.heed_before_resending(self)
            claim.make_own()
        was_admitted = self.is_approved_by_a_person or dispatching.get() is not None
        if is_first and was_admitted and (no := await precondition.last_word(self)):
            self.last_attempt = no
            return Situation.STOPPED
        if self.tool.before is not None and not claim.record.attempts:
            await claim.save()
            if failure := await attempt.read_before(self):
                self.last_attempt = failure
                return Situation.STOPPED
        if is_first and self.tool.checks_first and claim.has_done_nothing:
            await check.before_sending(self)
        if self.arguments.may_hold_streams and self.streams is None:
            self.streams = Streams(self.arguments.values)
        if self.tool.service is not None:
            self.tool.service.before_arming(self)
        earlier = claim.record.ending
        await claim.arm(is_repair)
        if earlier not in (None, Ending.PAUSED) and self.is_recorded and not is_repair:
            self._log_resend(earlier)
        ended = await attempt.run(self, is_repair)
        if ended.overdue is not None and self.is_recorded:
            ended = await overdue.outwait(self, ended.overdue, is_repair)
        return self.after(ended, is_repair)

    def _log_resend(self, earlier: Ending) -> None:
        """A `settle` that is too short may leave no other sign of a duplicate."""
        record, is_a_write = self.claim.record, self.tool.policy.kind == "write"
        rests_on_settle = is_a_write and earlier in LEAVES_DOUBT
        fields = {"attempt": record.attempts, "after": earlier.value, "settle": self.tool.settle}
        level: logs.Level = "warning" if rests_on_settle else "info"
        logs.log(level, "trueact.resend", tool=self.tool.label, reference=record.id, **fields)

    def after(self, ended: Attempt, is_repair: bool) -> Situation:
        claim = self.claim
        claim.end_attempt(ended, is_repair)
        if is_repair:
            self.last_repair = ended
        if not is_repair or ended.is_pause:
            self.last_attempt = ended
        is_safe = ended.retryable and self.resend_is_safe()
        return decide.after_attempt(ended, claim.record, self.tool.policy.kind, is_safe)

    def resend_is_safe(self) -> bool:
        kind, claim = self.tool.policy.kind, self.claim
        if kind != "keyed":
            return kind != "write"
        if self.tool.service is not None and not self.tool.service.covers(self):
            return False
        return claim.age() < self.tool.provider_ttl

    async def _may(self, wish: Try) -> bool:
        """Whether it is allowed. If so, its back-off has been waited out."""
        claim, tool, retry = self.claim, self.tool, self.tool.policy.retry
        if not claim.is_attended:
            return False
        if wish is Try.REPAIR:
            last, in_time = self.last_repair, self.runtime.clock.monotonic() < self.deadline
            may_go_on = last is None or (last.retryable and in_time)
            if tool.repair is None or not may_go_on or self.repairs >= retry.attempts:
                return False
            return self.streams is None or self.streams.rewind(tool.repair.wanted)
        own = self.last_attempt if claim.has_sent else None
        if wish is Try.SEND_IF_ASKED:
            return own is not None and retry.on_silent and await self._back_off(own)
        if wish is Try.SEND_FOR_RESULT and (tool.returns_nothing or not self.resend_is_safe()):
            return False
        if own is not None and not (own.retryable and await self._back_off(own)):
            return False
        return wish is Try.SEND or not claim.record.doubt or self.resend_is_safe()

    async def _back_off(self, failed: Attempt) -> bool:
        if self.sends >= self.tool.policy.retry.attempts:
            return False
        if self.streams is not None and not self.streams.rewind():
            return False
        pause = min(5.0, 0.2 * 2 ** min(self.sends - 1, 8)) * (0.5 + self.runtime.jitter() / 2)
        due = self.claim.ended + max(pause, failed.retry_after or 0.0)
        now = self.runtime.clock.monotonic()
        if max(due, now) > self.deadline:
            return False
        if due > now:
            await self.runtime.sleep(due - now)
        return True

    # 4. Check: see `check.py`. 5. Record

    async def _record(self, end: End, reading: Reading) -> Outcome:
        claim, record, last = self.claim, self.claim.record, self.last_attempt
        was_turned_away = last is not None and last.is_swallowed and not record.doubt
        if record.traits and self.sends:
            forget_changed_traits(self)
        record.doubt |= end.leaves_doubt
        was_told_it_worked = record.caller_told and record.pending is None
        record.state = state = decide.final_state(end, reading, record, claim.is_attended)
        if reading.seen is not Seen.UNKNOWN:
            record.pending = reading.pending if state is State.UNVERIFIED else None
        if state in DONE:
            record.doubt = state is State.UNVERIFIED
        if end.state is State.APPLIED and reading.why is None:
            record.checked = state is State.APPLIED
            record.partial = record.provisional = False
            if claim.result is None and record.result is None:
                # If so, the tool did its work some other way, and what it returned is true.
                claim.keep(last.result if last and was_turned_away else reading.result)
        record.is_news &= not (was_told_it_worked and state is State.APPLIED)
        if claim.is_attended:
            # After a slip, or with steps done, "it failed" is not the whole truth.
            hides_effect = record.ending is Ending.SLIP or record.stepped
            no_effect = state in (State.ABSENT, State.FAILED) and not hides_effect
            has_open_steps = last is not None and last.open_steps
            record.is_expected = state is State.UNVERIFIED
            # A step's tool speaks for it, unless that has finished while the step is pending.
            is_its_own = record.parent is None or record.pending is not None
            record.is_news = state in UNRESOLVED and is_its_own
            record.caller_told = no_effect or (state in DONE and not has_open_steps)
        is_own = record.fingerprint == claim.identity.draft.fingerprint
        answer = decide.answer(end, last) if is_own else Answer.KEY_CONFLICT
        detail = "" if end.why or answer is Answer.RESULT else reading.detail
        outcome = self.outcome(answer, end.why or reading.why, detail)
        await claim.finish(outcome)
        return outcome

    def outcome(self, answer: Answer, why: Why | None = None, detail: str = "") -> Outcome:
        claim, replayed = self.claim, answer is Answer.RESULT and not self.sends
        return Outcome(answer, claim.record, why, detail, claim.result, self.last_attempt, replayed)

    # 6. Answer

    def _answer(self, outcome: Outcome) -> Delivery:
        record = outcome.record
        if record.faked and record.faked[1] != self.experiment:
            record = replace(record, result=None)
            outcome = replace(outcome, record=record, result=None)
        if outcome.replayed and (why := intent.reason_not_to_replay(self, record)):
            outcome = intent.repeated(record, why)
        self.repeat = outcome.repeat
        if outcome.answer is not Answer.RESULT:
            delivery, entry = answers.failure(self, outcome)
        else:
            if outcome.result and record.conversation == self.claim.identity.draft.conversation:
                delivery = Delivery(outcome.result.value)
            else:
                delivery = answers.stored_result(self, outcome)
            entry = self.entry("success", record.state, None, record, outcome.replayed)
            if record.pending is not None and record.state is State.UNVERIFIED:
                entry = replace(entry, effect="pending", _pending=answers.pending(self, record))
            if outcome.replayed and intent.was_asked_twice(self.claim.identity, record):
                entry = replace(entry, _fate="once")
        self.report(entry, delivery)
        return delivery

    def entry(
        self,
        label: Label | None,
        state: State,
        error: BaseException | None,
        record: Record | None = None,
        replayed: bool = False,
    ) -> Call:
        """The call as its run lists it. `record` may be an earlier caller's."""
        if label == "success" and self.is_misled:
            label = "silent"
        first, first_label = self.first_attempt, None
        if first is not None and not first.is_pause:
            first_label = "reported"
            if first.ending is Ending.RETURNED or first.is_swallowed:
                stood = label == "success" and self.sends + self.repairs == 1
                first_label = "success" if stood else "silent"
        failed_by_value = "tool_error" if label == "reported" else None
        named = record or (self.identity.draft if self.identity else None)
        return Call(
            tool=self.tool.label,
            outcome=label,
            effect=EFFECTS.get(state, "unknown"),
            attempts=self.sends,
            replayed=replayed,
            key=record.key if record else self.key,
            reference=named.id if named and self.is_recorded else None,
            error=failed_by_value if error is None else type(error).__name__,
            first_outcome=first_label,  # type: ignore[arg-type]
            faults=tuple(self.faults),
            _subject=self.identity.subject if self.identity else self.tool.name,
            _is_step=self.outer is not None,
            _title=self.tool.policy.title,
        )

    def report(self, entry: Call, delivery: Delivery) -> None:
        if self.outer is not None and self.identity is not None and self.is_recorded:
            self.outer.after_step(self.identity, entry, delivery.error)
        if not self.is_probe:
            self._take_place(entry)
            if self.run is not None:
                entry = entry if self.is_recorded else lookups.placed(self, entry)
                self.run._calls.append(entry)
                if self.run._flaws.open and self.outer is None and dispatching.get() is None:
                    self.run._flaws.dispatched(self.tool.function.__name__, None)
            if (dispatch := dispatching.get()) is not None:
                dispatch.calls.append(entry)
        self.announce(entry, delivery.value)

    def _take_place(self, entry: Call) -> None:
        """Note the call among its run's writes, for those that repeat it or an earlier one."""
        identity = self.identity
        if self.run is not None and not self.is_protected:
            self.run._order.unprotected += 1
        if (lent := loan.get()) is not None and entry.attempts and entry.reference:
            lent.own_calls.add(entry.reference)
        if identity is None or identity.order is None:
            return
        if entry.effect == "unknown" and self.sends and identity.order.earlier is not None:
            # The ledger may lose its hold on rewordings, or get it late.
            identity.order.earlier.append(replace(self.claim.record, state=State.RUNNING))
        if entry.outcome is None:
            return
        if (who := identity.asker) is not None and who.is_model:
            intent.note_models_write(self, self.repeat)
        for order in (identity.order, who.order) if who else (identity.order,):
            order.note(identity, entry)
        if self.run is not None and self.run._enclosing and self.sends and entry.effect != "absent":
            for enclosing in list(self.run._lineage())[1:]:
                enclosing._order.writes += enclosing.tenant == self.run.tenant

    def announce(self, entry: Call, result: object) -> None:
        for listener in self.listeners:
            listener.ended(entry, result)
        is_fine = entry.outcome == "success" and entry.effect == "applied"
        if not is_fine or "structlog" in sys.modules or logs.stdlib.isEnabledFor(logging.DEBUG):
            answers.log_call(self, entry)

    def log(self, level: logs.Level, event: str, **fields: object) -> None:
        reference = self.claim.record.id if self.is_recorded and self.key else None
        logs.log(level, event, tool=self.tool.label, reference=reference, **fields)

    def _interrupted(self, error: BaseException) -> Call:
        """For an exception that is not the answer to the call."""
        if is_pause(error):
            return self.entry(None, State.SUSPENDED, None)
        is_sent = self.key is not None and self.tool.policy.kind != "read"
        label: Label = "aborted" if _failures.is_interruption(error) else "reported"
        entry = self.entry(label, State.IN_DOUBT if is_sent else State.FAILED, error)
        return replace(entry, first_outcome=entry.first_outcome or label)
