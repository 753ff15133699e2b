"""A conversation's history in the ledger, as one request reads it and adds to it.

There is a `Tally` for each set of `same` values, so a call costs the same however many came before.
It counts by tool and not by rule, so a rule that is edited keeps its count.
"""

import contextlib
import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable

from trueact._core.errors import LedgerError
from trueact._core.limits import MAX_HISTORY
from trueact._core.policy import Policy, key_of
from trueact._core.settings import Settings, settings
from trueact._engine.identity import conversation_hash
from trueact._engine.paused import mark_id_of
from trueact._engine.run import Run
from trueact._engine.salt import salt_in
from trueact._ledger.interface import Ledger
from trueact._ledger.memory import MemoryLedger
from trueact._ledger.tally import Admitted, Stage, Tally
from trueact._ledger.urls import ledgers
from trueact._spec.history import Arguments, Past, applies, objection, same_texts
from trueact._spec.rules import Rule, is_among
from trueact._values.digest import digest

Objections = list[tuple[Rule, tuple[str, str]]]

# Of the runs whose ids were made up, so that no other run can continue their conversations.
_private: weakref.WeakKeyDictionary[Run, MemoryLedger] = weakref.WeakKeyDictionary()


class Tallies:
    """Its methods block, and may raise `LedgerError` or `ConfigError`."""

    def __init__(
        self,
        rules: list[Rule],
        run: Run,
        tool: str,
        arguments: Arguments,
        policy: Policy | None,
        subject: str,
        asker: str,
    ) -> None:
        self._run, self._arguments, self._policy = run, arguments, policy
        token = os.urandom(8).hex()
        self._me = Admitted(token, token, tool, subject, digest(run.id)[:16], asker)
        self._rules = [rule for rule in rules if rule.to or is_among(tool, named_by(rule))]
        self.is_ruled = any(is_among(tool, named_by(rule)) for rule in rules)
        self.is_shared = run._given_conversation is not None
        self.repeats_another = False  # It was let through as the repeat of another request.
        self._subject, self._may_repeat = subject, True
        self._previous: dict[str, str | None] = {}  # As found, in each tally that it has changed.

    def begin(self, is_refused: bool, is_observing: bool) -> Objections:
        """Count the call, unless it is refused. Of two that race, one sees the other."""
        places: dict[str, list[Rule]] = {}
        # The narrowest first: a call that loses a race then holds nothing that others need.
        for rule in sorted(self._rules, key=lambda rule: -len(rule.same)):
            places.setdefault(self._place(rule, self._arguments), []).append(rule)
        if not places:
            return []
        self._me = self._me._replace(subject=digest(self._salt, self._subject)[:16])
        seen = [(self._read(place), rules) for place, rules in places.items()]
        found = [each for tally, rules in seen for each in self._judge(tally, rules)[1]]
        if (found or is_refused) and not is_observing:
            return found
        lost: Objections = []

        def count(rules: list[Rule], tally: Tally) -> None:
            if all(each.token != self._me.token for each in tally.latest):  # A reply may be lost.
                first, objections = self._judge(tally, rules)
                lost.extend(() if is_observing else objections)
                if not lost:
                    self._add(tally, rules, first)

        try:
            for tally, rules in seen:
                self._change(tally, functools.partial(count, rules))
        except LedgerError:
            with contextlib.suppress(LedgerError):
                self.end(None, is_undone=True)
            raise
        if lost:
            self.end(None, is_undone=True)
        return lost or found

    def begin_as_new(self) -> Objections:
        self.end(None, is_undone=True)
        self._may_repeat = False
        return self.begin(is_refused=False, is_observing=False)

    def meet(self, met: list[tuple[Rule, Arguments, bool]], is_stale: bool) -> None:
        """A stale result, as a replay's is, never replaces another."""

        def note(name: str, is_met: bool, tally: Tally) -> None:
            tally.met[name] = tally.met.get(name, is_met) if is_stale else is_met

        for rule, known, is_met in met:
            tally = self._read(self._place(rule, known))
            self._change(tally, functools.partial(note, _condition(rule), is_met))

    def end(self, stage: Stage | None, is_undone: bool) -> None:
        """With no `stage` it had no effect. If it `is_undone`, it was not the last call either."""

        def settle(previous: str | None, tally: Tally) -> None:
            token = self._me.token
            if is_undone and tally.previous in (None, self._me.tool):
                tally.previous = previous
            tally.latest = [
                each._replace(stage=stage) if stage and each.token == token else each
                for each in tally.latest
                if stage or each.token != token
            ]

        while self._previous:
            place, previous = self._previous.popitem()
            self._change(self._read(place), functools.partial(settle, previous))

    def _judge(self, tally: Tally, rules: list[Rule]) -> tuple[str | None, Objections]:
        """The call that this one repeats, and the rules that it breaks."""
        me, policy = self._me, self._policy
        first = self._repeated(tally)
        if first is not None:
            askers = {each.asker for each in tally.latest if each.first == first}
            self.repeats_another |= not me.asker or me.asker not in askers
            # If it has been undone since, it will run again. It does not count against itself.
            if not (policy and policy.postcondition and me.asker and me.asker not in askers):
                return first, []
        calls = {each.first: each.tool for each in tally.latest if each.first != first}
        counts = Counter(calls.values()) + Counter(tally.earlier)
        previous = None if first and tally.previous == me.tool else tally.previous

        def possible(rule: Rule, key: str) -> int:
            return sum(n for tool, n in counts.items() if is_among(tool, getattr(rule, key)))

        found = []
        for rule in (rule for rule in rules if applies(rule, me.tool)):
            met = tally.met.get(_condition(rule))
            past = Past(functools.partial(possible, rule), met, previous)
            if how := objection(rule, me.tool, self._arguments, past):
                found.append((rule, how))
        return first, found

    def _repeated(self, tally: Tally) -> str | None:
        """With no policy a repeat would be sent, so it is a second call even on a resume."""
        me, policy, key = self._me, self._policy, key_of(self._policy)
        alike = [each for each in tally.latest if each.subject == me.subject]
        if policy is None or not (alike and self._may_repeat):
            return None
        for each in alike:
            if me.asker and (each.run, each.asker) == (me.run, me.asker):
                return each.first
        last, scope = alike[-1], key.scope or ("tenant" if key.names else "run")
        is_in_scope = last.run == me.run if scope == "run" else scope != "call"
        is_same = policy.kind in ("write", "keyed") and (
            is_in_scope or last.stage == "in_doubt" or self._was_cut_off(last)
        )
        return last.first if is_same else None

    def _was_cut_off(self, other: Admitted) -> bool:
        """Whether its worker is gone, so that a repeat will adopt it. A live one may end first."""
        if other.stage != "running":
            return False
        name = conversation_hash(self._settings.namespace, self._run.tenant, self._run.conversation)
        reply = self._ledger.recent(name, MAX_HISTORY)
        return any(
            other.asker in call.call_ids and not (call.caller_told or call.is_live(reply.now))
            for call in reply.records
        )

    def _add(self, tally: Tally, rules: list[Rule], first: str | None) -> None:
        me, before = self._me, tally.previous
        if first is None:
            tally.previous = me.tool if any(is_among(me.tool, r.from_) for r in rules) else None
        if any(is_among(me.tool, named_by(rule)) for rule in rules):
            tally.latest = [*tally.latest, me._replace(first=first or me.token)]
        elif tally.previous == before:
            return
        self._previous[tally.id] = before
        if len(tally.latest) > MAX_HISTORY:
            oldest = tally.latest.pop(0)
            if all(each.first != oldest.first for each in tally.latest):
                tally.earlier[oldest.tool] = tally.earlier.get(oldest.tool, 0) + 1

    @functools.cached_property
    def _settings(self) -> Settings:
        return settings()

    @functools.cached_property
    def _ledger(self) -> Ledger:
        if self.is_shared:
            return ledgers[self._settings.ledger]
        return _private.get(self._run) or _private.setdefault(self._run, MemoryLedger())

    @functools.cached_property
    def _salt(self) -> str:
        return salt_in(self._ledger, self._settings.namespace)

    def _place(self, rule: Rule, arguments: Arguments) -> str:
        run, same = self._run, sorted(zip(rule.same, same_texts(rule, arguments), strict=True))
        tenant = run.tenant or self._settings.tenant
        return digest("tally", self._salt, self._settings.namespace, tenant, run.conversation, same)

    def _read(self, place: str) -> Tally:
        found = self._ledger.read(place).found
        return found if isinstance(found, Tally) else Tally(place)

    def _change(self, tally: Tally, edit: Callable[[Tally], None]) -> None:
        while True:
            before = tally.progress()
            edit(tally)
            if tally.progress() == before:
                return
            tally.namespace, tally.retention = self._settings.namespace, self._settings.retention
            tally.pause = mark_id_of(self._run, self._run.id)
            if self._ledger.write(tally, durable=True).stored:
                break
            tally = self._read(tally.id)
        if self.is_shared:  # An agent with no protected tool has no heartbeat to do it.
            self._ledger.sweeper.is_wanted = True
            self._ledger.sweeper.start_if_due()


def named_by(rule: Rule) -> tuple[str, ...]:
    """The tools whose calls the rule judges or counts."""
    return rule.tool + rule.excludes + rule.not_after + rule.from_ + rule.to


def _condition(rule: Rule) -> str:
    return digest(rule.requires + rule.result_of, rule.field, rule.one_of, rule.none_of)[:16]
