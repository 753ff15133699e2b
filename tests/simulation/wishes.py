"""What episodes about intent share. Only the script knows which wish a call is for.

The engine sees calls. The judge sees wishes: each may have one effect, and is answered as done
only if it is.
"""

import functools
from dataclasses import dataclass, field

from tests.simulation import worker as scripts
from tests.simulation.stage import Stage
from tests.simulation.worker import LEASE, Worker, here
from tests.simulation.world import Broken, World
from trueact import InDoubt, NotApplied, Policy, Refused, Repeated, Retry, current, unsent
from trueact._engine.context import Asker, asker, innermost_run, setting
from trueact._engine.tool import Tool


@dataclass(eq=False)
class Wish:
    subject: str
    state: str | None = None  # What it sets its subject to. With none, it adds something.
    tenant: str | None = None
    conversation: str = "conversation"
    callers: list = field(default_factory=list)
    is_confirmed: bool = False
    was_met: bool = False  # At some answer to it. A replay then says what was true at the time.

    @property
    def is_told(self):
        return any(each.is_success for each in self.callers)


@dataclass
class Deed:
    key: str  # Also its receipt, which the tool returns.
    caller: "Caller"
    shows_at: float


async def look_at_the_state():
    return await here.get().look()


async def look_for_the_key():
    assert current().key  # The engine reads a postcondition first unless it names these.
    return await here.get().look()


class Service(World):
    def __init__(self, policy):
        super().__init__(policy, LEASE)
        self.held_before = set()  # The keys whose postcondition held before their first send.

    def commit(self, key, now, shows_at, whole):
        caller = here.get()
        if self.policy.kind == "keyed" and self.of(key):
            return
        if self.done_for(caller.wish):
            caller.episode.refuse("a duplicate", "duplicates past the stated limit")
        self.effects.append(Deed(key, caller, shows_at))

    def read(self, key, began, now):
        caller = here.get()
        wish, by_key = caller.wish, caller.tool.policy.postcondition is look_for_the_key
        shown = [each for each in self.about(wish) if each.shows_at <= now]
        if wish.state is not None:
            shown = [each for each in shown[-1:] if each.caller.wish.state == wish.state]
        holds = any(each.key == key or not by_key for each in shown)
        if holds and not self.was_sent(key):
            self.held_before.add(key)
        return holds or self.miss(key, began)

    def was_sent(self, key):
        return any(each.key == key for each in self.sends)

    def done_for(self, wish):
        return [each for each in self.effects if each.caller.wish is wish]

    def about(self, wish):
        where = wish.tenant, wish.subject
        return [e for e in self.effects if (e.caller.wish.tenant, e.caller.wish.subject) == where]

    def is_as_wished(self, wish):
        if wish.state is None:
            return bool(self.done_for(wish))
        return any(each.caller.wish.state == wish.state for each in self.about(wish)[-1:])


class Caller(Worker):
    """One call, made for a wish."""

    def __init__(self, episode, wish, tool, arguments, request):
        super().__init__(episode)
        self.wish, self.tool, self.arguments = wish, tool, arguments
        self.request = request  # The model's, which is alone in its reply. `None` for plain code.
        self.what = wish.tenant, tool.name, arguments  # Equal for identical calls.
        self.began_at, self.left_at, self.sends = episode.now, None, []
        self.known = set()  # The ids that its process has used: the engine's `Tool.recent`.

    @property
    def is_success(self):
        return self.entry is not None and self.entry.outcome == "success"

    @property
    def has_failed(self):
        return self.entry is not None and self.entry.effect == "absent"

    @property
    def is_repeated(self):
        return isinstance(self.error, Repeated)

    @property
    def missed_its_answer(self):
        """Cut off between the ledger's last write and the return. No ledger can show that."""
        return self.signed_off_at is not None and self.entry is None

    @property
    def is_forgotten(self):
        """Answered as done, but a fault kept that from the ledger."""
        episode = self.episode
        has_fault = self.met_a_ledger_fault or episode.counts["ledger_restart"]
        if not (self.is_success and (has_fault or episode.counts["power_cut"])):
            return False
        stored = episode.ledger.read(self.entry.reference).record
        return stored is None or not stored.caller_told

    def unsettled(self, new):
        """Its sends that `new` could double."""
        world = self.world
        return [
            sent
            for sent in self.sends
            if sent.allowed_at < new.allowed_at
            and world.may_have_landed(sent, new.allowed_at)
            and not (world.policy.kind == "keyed" and sent.key == new.key)
        ]

    def judge_send(self, sent):
        for sender in self.wish.callers:
            if sender.unsettled(sent):
                how = "blind resend" if sender.what == self.what else "a reworded call was sent"
                self.episode.refuse(how)
        self.episode.judge_send(self, sent)
        self.sends.append(sent)

    def judge_answer(self):
        episode, world, wish = self.episode, self.world, self.wish
        episode.counts[f"answer: {'result' if self.is_success else type(self.error).__name__}"] += 1
        receipt = self.error.result if self.is_repeated else self.value
        makers = [each.caller.wish for each in world.of(receipt)]
        if makers and all(each.tenant != wish.tenant for each in makers):
            raise Broken("a tenant got another's result")
        if makers and not episode.may_see(self, makers):
            self.refuse("a caller got another wish's result")
        wish.was_met |= bool(world.done_for(wish)) or world.is_as_wished(wish)
        # A call that was told as unverified may since have been sent again by its repeat.
        told = [each.entry.key for each in wish.callers[:-1] if each.is_success]
        wish.was_met |= any(map(world.of, told))
        if self.is_success and not wish.was_met:
            if self.entry.effect == "unverified" and self.has_sent_in_vain():
                episode.counts["told as unverified, with no effect"] += 1
            else:
                self.refuse("a skipped effect was reported as done")
        # Another caller may have sent it while this answer was on its way.
        earlier = [e for e in world.done_for(wish) if e.caller.allowed_at <= self.wrote_at]
        if isinstance(self.error, NotApplied) and earlier:
            episode.refuse("an effect that exists was reported as absent")
        others = [each for each in episode.workers if each is not self]
        twins = [each for each in others if each.what == self.what]
        if self.is_repeated and not any(each.sends for each in twins):
            raise Broken("Repeated, though this tenant never sent that call")
        is_held = isinstance(self.error, InDoubt) and not (twins or self.sends)
        if (is_held or isinstance(self.error, Refused)) and not any(map(self.may_reword, others)):
            raise Broken("blocked by a doubt about another tenant, conversation or subject")
        episode.judge_answer(self)

    def refuse(self, what):
        """Unless the call was merged with an identical one that only looks unanswered."""
        episode = self.episode
        if self.entry.key in episode.forgotten:
            episode.counts["merged with a call whose ending the ledger lost"] += 1
        else:
            episode.refuse(what)

    def has_sent_in_vain(self):
        key = self.entry.key
        return self.world.was_sent(key) and not (self.saw_absent or self.world.of(key))

    def may_reword(self, other):
        ours, theirs = (
            (each.what[:2], each.wish.conversation, each.wish.subject) for each in (self, other)
        )
        return ours == theirs and self.what != other.what


class Wishes(Stage):
    is_calm = False

    def __init__(self, seed):
        super().__init__(seed)
        pick = self.random
        self.enabled -= {"half", "hidden_write"}  # These are about one call, and not about intent.
        self.recovers_results = pick.random() < 0.5
        self.new_policy = functools.partial(
            Policy,
            kind=pick.choice(["write", "write", "write", "keyed"]),
            settle=pick.choice([0.0, 0.5, 2.0, 2.0, 6.0, None]),
            retry=Retry(
                pick.choice([1, 3]),
                timeout=0.5 if "overdue" in self.enabled else None,
                deadline=pick.choice([1.0, 25.0, 25.0]),
            ),
            provider_ttl=1e6,
            no_effect=lambda error: isinstance(error, scripts.Throttled) and unsent(error),
        )
        self.policy = self.new_policy()
        self.forgotten = set()  # Keys of calls that were done, as only a lost process knows.
        self.world, self.tools = Service(self.policy), []

    def new_tool(self, function, postcondition, **options):
        if postcondition is None:
            self.enabled.discard("no_op")  # Nothing could show it.
        policy = self.new_policy(postcondition=postcondition, **options)
        self.tools.append(Tool(function, policy))
        return self.tools[-1]

    @property
    def can_always_tell(self):
        return self.policy.settle is not None and all(each.postcondition for each in self.tools)

    def calm_down(self):
        self.is_calm = True
        for tool in self.tools:
            tool.deadline = 60.0

    async def ask(self, process, run, wish, tool, arguments, request):
        """`process` lists the callers that share a memory, and die together."""
        caller = Caller(self, wish, tool, arguments, request)
        if any(each.is_dead for each in process):
            return caller
        self.forgotten |= {e.entry.key for e in self.workers if e.is_forgotten and e not in process}
        tool.recent = caller.known = process[-1].known if process else set()
        for callers in (process, wish.callers, self.workers):
            callers.append(caller)
        with setting(innermost_run, run):
            who = None if request is None else Asker(f"id {request}", f"reply {request}", True)
        with setting(asker, who):
            await caller.make(run, tool, *arguments)
        caller.left_at = self.now
        for each in process if caller.is_dead else ():
            each.die()
        return caller

    def finish(self, process):
        self.start(0, process)
        self.drain()
