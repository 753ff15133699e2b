"""Conversations ask for a refund, message after message, until they hear that it is done."""

import itertools
import math

from tests.simulation.stage import STORM
from tests.simulation.wishes import Wish, Wishes, look_for_the_key
from tests.simulation.worker import elapse, here
from tests.simulation.world import Broken
from trueact._engine.run import Run


async def refund(order_id: str, amount: int, note: str) -> str:
    return await here.get().send(is_repair=False)


def wordings(order):
    return [(order, 5, "late"), (order, 5, "It came late"), (order.lower(), 6, "late")]


class Conversations(Wishes):
    rewords = has_business_key = False

    def __init__(self, seed):
        super().__init__(seed)
        self.is_model, self.ids = self.random.random() < 0.5, itertools.count()
        look = self.random.choice([None, look_for_the_key, look_for_the_key])
        self.tool = self.new_tool(refund, look, key="order_id" if self.has_business_key else None)
        self.runs = {}  # The id of each wish's latest.

    def begin(self):
        for wish, conversation in self.askers:
            delay = self.random.uniform(0, self.random.choice([0.01, 3, STORM]))
            self.start(delay, self.keep_asking(wish, conversation))

    async def keep_asking(self, wish, conversation):
        pick, run, process = self.random, None, []
        arguments = wordings(wish.subject)[0]
        for _ in range(4):
            if run is None or pick.random() < 0.5:
                run, process = self.next_run(wish, conversation), []
            caller = await self.put(process, run, wish, arguments)
            if caller.is_success or caller.is_repeated:
                return
            if caller.entry is None:
                run = None
            await elapse(pick.choice([0.0, 1.0, 6.0]))
            if self.rewords and not self.missed_its_answer(wish):
                arguments = pick.choice(wordings(wish.subject))

    def next_run(self, wish, conversation):
        """The same run entered again, or the next message's. Ids are unique only in a tenant."""
        number = self.runs.get((wish, conversation), 0)
        number += self.random.random() < 0.6 and not self.missed_its_answer(wish)
        self.runs[wish, conversation] = number
        return Run(f"{wish.subject} {number}", conversation, wish.tenant)

    def missed_its_answer(self, wish):
        return any(each.missed_its_answer for each in wish.callers)

    async def put(self, process, run, wish, arguments):
        request = next(self.ids) if self.is_model else None
        return await self.ask(process, run, wish, self.tool, arguments, request)

    def after_the_storm(self):
        self.calm_down()
        self.finish(self.ask_for_others())
        if self.can_always_tell:
            self.finish(self.ask_again())

    async def ask_for_others(self):
        """Whatever is still in doubt, another tenant and another subject go ahead."""
        first, conversation = self.askers[0]
        for subject, tenant in (first.subject, "newcomer"), ("Z9", first.tenant):
            wish = Wish(subject, tenant=tenant, conversation=conversation)
            run = Run(f"{first.subject} 0", conversation, tenant)
            if not (caller := await self.put([], run, wish, wordings(subject)[0])).is_success:
                raise Broken(f"another tenant or subject was blocked: {caller.error!r}")

    async def ask_again(self):
        """Repeating a wish's calls as they were made must settle it."""
        for wish, conversation in self.askers:
            if any(each.is_success or each.is_repeated for each in wish.callers):
                continue
            made = [each.arguments for each in sorted(wish.callers, key=self.likely_first)]
            for arguments in list(dict.fromkeys(made)) * 2:
                caller = await self.put([], self.next_run(wish, conversation), wish, arguments)
                if caller.is_success or caller.is_repeated:
                    break
            else:
                self.refuse(f"after the faults stopped, a call ended in {caller.error!r}")

    def likely_first(self, caller):
        return not caller.missed_its_answer, -caller.began_at

    def may_see(self, caller, makers):
        return caller.wish in makers

    def judge_send(self, caller, sent):
        """A call is in doubt once its caller has gone without an outcome."""
        claims = [each for each in caller.wish.callers[:-1] if each.allowed_at is not None]
        if claims and not (claims[-1].has_failed and not claims[-1].met_a_ledger_fault):
            return  # It only finishes its own call, which began before the other was in doubt.
        for other in self.workers:
            wish = other.wish
            # A thread may go on with the attempt of a caller that was cancelled.
            ends = [other.left_at or math.inf, *(each.ended_at for each in other.sends)]
            is_left = max(ends) < caller.began_at or (ends[0] < caller.began_at and other.entry)
            is_twin = other.what == caller.what and wish is not caller.wish
            is_known = wish.is_told or self.missed_its_answer(wish)
            if is_twin and is_left and not is_known and other.unsettled(sent):
                self.refuse("a call in doubt was sent by another conversation")

    def judge_answer(self, caller):
        if not caller.is_repeated:
            return
        if self.world.done_for(caller.wish):
            self.refuse("Repeated, for a call whose own outcome never reached its caller")


class Crowd(Conversations):
    """Several tenants, each with several conversations, make the identical call."""

    def __init__(self, seed):
        self.has_business_key = seed % 5 == 0
        super().__init__(seed)
        self.askers = []
        for tenant in self.random.sample([None, "acme", "bolt"], self.random.randint(1, 3)):
            shared = self.has_business_key and Wish("A1", tenant=tenant)
            for name in "abc"[: self.random.randint(1, 3)]:
                self.askers.append((shared or Wish("A1", None, tenant, name), name))


class Rewording(Conversations):
    """One conversation tries again in other words, and may ask about another order meanwhile."""

    rewords = True

    def __init__(self, seed):
        super().__init__(seed)
        orders = ["A1", "B2"][: self.random.randint(1, 2)]
        self.askers = [(Wish(order), "conversation") for order in orders]
