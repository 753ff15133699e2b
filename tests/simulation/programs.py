"""One run goes through a list of wishes, as plain code or as a model, and is entered again."""

import itertools

from tests.simulation.stage import STORM
from tests.simulation.wishes import Wish, Wishes, look_at_the_state, look_for_the_key
from tests.simulation.worker import Pause, elapse, here
from trueact import InDoubt, Key
from trueact._engine.run import Run

# A model's run is entered again at a checkpoint, or from its start with old or new request ids.
DRIVERS = ("code", "code", "checkpoint", "replay", "replan")


async def switch(light_id: str, state: str) -> str:
    return await here.get().send(is_repair=False)


async def credit(customer_id: str) -> str:
    return await here.get().send(is_repair=False)


class Program(Wishes):
    is_each_meant = False

    def __init__(self, seed):
        super().__init__(seed)
        self.driver = self.random.choice(DRIVERS)
        self.confirms = self.driver != "code" and self.random.random() < 0.7
        self.loops = self.driver != "code" and self.random.random() < 0.3
        self.at, self.request, self.ids = 0, None, itertools.count()
        self.offer, self.answered, self.is_finished = None, [], False

    def begin(self):
        self.start(0, self.keep_entering())

    async def keep_entering(self):
        while self.now < STORM and len(self.workers) < 25:
            await self.enter()
            # A job that has finished may be delivered again.
            if self.is_finished and self.random.random() < 0.6:
                return
            await elapse(self.random.choice([0.01, 1, 5]))

    def after_the_storm(self):
        self.calm_down()
        self.finish(self.enter())
        if self.is_finished or not self.can_always_tell:
            return
        key = self.workers[-1].entry.key
        if self.forgotten or key in self.world.held_before or key in self.unread_before:
            self.counts["left for a person, as no read can tell"] += 1
        else:
            self.refuse(f"after the faults stopped, a call ended in {self.workers[-1].error!r}")

    async def enter(self):
        run, process, self.is_finished = Run("run", "conversation", None), [], False
        if self.driver == "checkpoint":
            run._order.is_resumed = bool(self.workers)
        else:
            self.at, self.request, self.offer, self.answered = 0, None, None, []
        while self.at < len(self.wishes):
            if not await self.pursue(process, run, self.wishes[self.at]):
                return
            self.at += 1
            # A framework replays an old request: one of this process, or one that was sent.
            old = [each for each in self.answered if each in process or each.sends]
            if old and self.random.random() < 0.1:
                first = self.random.choice(old)
                if not (await self.put(process, run, first.wish, first.request)).is_success:
                    return
        self.is_finished = True
        self.judge_the_end()

    async def pursue(self, process, run, wish):
        """Whether to go on to the next wish. A failure is tried again, or ends the run."""
        pick = self.random
        for tried in range(4):
            if self.driver != "code" and self.request is None:
                self.request = f"{self.at}.{tried}" if self.driver == "replay" else next(self.ids)
            caller = await self.put(process, run, wish, self.request)
            if caller.entry and self.request is not None and pick.random() < 0.2:
                caller = await self.put(process, run, wish, self.request)  # Retry middleware.
            if caller.entry is None or isinstance(caller.error, Pause):
                return False
            self.request = None
            if caller.is_success and caller.entry.effect == "applied" and self.driver != "code":
                self.answered.append(caller)
            if caller.is_success and not (self.loops and tried < 3 and pick.random() < 0.3):
                return True
            if caller.is_repeated and (tried > 1 or wish.is_told or not self.confirms):
                return True
            if not (caller.is_success or caller.is_repeated):
                if self.now < STORM and pick.random() < 0.3:
                    return False
                await elapse(pick.choice([0.0, 2.0]))
        return False

    async def put(self, process, run, wish, request):
        if self.offer is not None and self.offer[0] == self.call_for(wish):
            wish.is_confirmed |= request is not None and self.offer[1] != request
        caller = await self.ask(process, run, wish, *self.call_for(wish), request)
        if caller.entry is not None:
            self.offer = (self.call_for(wish), request) if caller.is_repeated else None
        return caller

    def refuse(self, what, *excused_as):
        """A replay that finds a lost ending gives `InDoubt`, and leaves no trace of that."""
        if self.is_each_meant and what in ("blind resend", "a duplicate"):
            answers = [each for each in here.get().wish.callers if each.entry]
            was_lost = any(each.is_success and each.entry.key in self.forgotten for each in answers)
            if was_lost and any(isinstance(e.error, InDoubt) and not e.sends for e in answers):
                self.counts[f'{what} under scope="call", after a lost ending'] += 1
                return
        if what != "a duplicate" and self.driver != "checkpoint" and self.has_gap():
            self.counts["matched out of step, as an earlier entry went past Repeated"] += 1
            return
        super().refuse(what, *excused_as)

    def has_gap(self):
        """An earlier entry was told `Repeated` for a wish, and went on to send for later ones."""
        earlier = [each for each in self.workers if each.known is not self.workers[-1].known]
        told = (at for at, each in enumerate(earlier) if each.is_repeated)
        return any(
            each.sends
            and each.wish is not earlier[at].wish
            and not any(e.sends for e in earlier[:later] if e.wish is earlier[at].wish)
            for at in told
            for later, each in enumerate(earlier[at:], at)
        )

    def may_see(self, caller, makers):
        """A wish that was sent has its own result. Any other may share an identical call's."""
        # A resend of an earlier wish's call, which had no effect, stays that one's.
        senders = {sent.key: each.wish for each in self.workers[::-1] for sent in each.sends}
        own = any(senders[each.key] is caller.wish for each in self.world.done_for(caller.wish))
        if self.is_each_meant or own:
            return caller.wish in makers
        return any(self.call_for(each) == self.call_for(caller.wish) for each in makers)

    def judge_send(self, caller, sent):
        wish, world = caller.wish, self.world
        # A request that confirmed it may have died between its claim and its send.
        claims = (each for each in self.workers if each.allowed_at and each.wish.is_confirmed)
        is_confirmed = any(each.engine.claim.record.key == sent.key for each in claims)
        if self.is_each_meant or wish.is_confirmed or is_confirmed or world.was_sent(sent.key):
            return
        earlier = any(each.caller.what == caller.what for each in world.effects)
        if earlier and (caller.tool.postcondition is None or world.is_as_wished(wish)):
            self.refuse("a repeat was sent, though nothing showed that it was meant")

    def judge_answer(self, caller):
        if not caller.is_repeated:
            return
        # A resume may bring a person's input, so asking anew after one is no mere loop.
        requests = [each.request for each in caller.wish.callers if each.is_success]
        is_asked_anew = self.driver == "checkpoint" and requests and caller.request not in requests
        if is_asked_anew and not self.is_each_meant:
            return
        before = self.wishes[: self.wishes.index(caller.wish)]
        # A pass may send what an earlier one went without, and that comes between.
        makers = [each.caller.wish for each in self.world.effects]
        since = makers[makers.index(caller.wish) :] if caller.wish in makers else None
        if self.is_each_meant or (since and not any(each in before for each in since)):
            self.refuse("Repeated, for a call that is meant or is only a replay")
        if self.call_for(caller.wish) not in map(self.call_for, before):
            self.refuse("Repeated, for the first such call")
        if self.can_always_tell and self.is_calm:
            self.refuse("Repeated, where the postcondition could decide")

    def judge_the_end(self):
        """Each subject is as its last wish left it, if that was plainly answered as done."""
        for wish in {wish.subject: wish for wish in self.wishes}.values():
            last = next(each for each in reversed(wish.callers) if each.entry)
            is_sure = last.is_success and last.entry.effect == "applied"
            if is_sure and not self.world.is_as_wished(wish):
                last.refuse("a run ended with a skipped effect reported as done")


class Switches(Program):
    """Set, unset, set, with other writes and plain repeats between."""

    def __init__(self, seed):
        super().__init__(seed)
        pick = self.random
        steps = [("L1", "on"), ("L1", "off"), ("L1", "on")]
        for _ in range(pick.randrange(4)):
            step = pick.choice(["L1", "L1", "L2"]), pick.choice(["on", "off"])
            steps.insert(pick.randint(1, len(steps)), step)
        self.wishes = [Wish(*step) for step in steps]
        self.is_each_meant = pick.random() < 0.15
        self.loops &= not self.is_each_meant
        key = Key(scope="call") if self.is_each_meant else None
        look = pick.choice([None, look_at_the_state, look_for_the_key])
        self.on = self.off = self.new_tool(switch, look, name="switch", key=key)
        if pick.random() < 0.5:
            self.off = self.new_tool(switch, pick.choice([look, None]), name="undo", key=key)
        if self.policy.settle is None:  # Then nothing bounds how long a stale read may mislead.
            self.enabled -= {"stale_read", "late_commit"}

    def call_for(self, wish):
        return self.on if wish.state == "on" else self.off, (wish.subject, wish.state)


class Credits(Program):
    """Identical calls under `Key(scope="call")`. Each is meant, and their effects add up."""

    is_each_meant = True

    def __init__(self, seed):
        super().__init__(seed)
        pick, self.loops = self.random, False
        self.wishes = [Wish(pick.choice(["C1", "C1", "C2"])) for _ in range(pick.randint(2, 4))]
        look = pick.choice([None, look_for_the_key, look_for_the_key])
        self.tool = self.new_tool(credit, look, key=Key(scope="call"))

    def call_for(self, wish):
        return self.tool, (wish.subject,)
