"""One seeded story: several workers make the same call while things go wrong, and then stop."""

from tests.simulation import worker as scripts
from tests.simulation.stage import STORM, Stage
from tests.simulation.worker import LEASE, Worker
from tests.simulation.world import World
from trueact import NotApplied, Policy, Retry, unsent
from trueact._engine.tool import Tool
from trueact._ledger.record import UNRESOLVED, State

_MAY_HAVE_EFFECT = {*UNRESOLVED, State.APPLIED} - {State.OWED}


class Episode(Stage):
    def __init__(self, seed):
        super().__init__(seed)
        pick = self.random
        self.identity = pick.choice(["business key", "one run", "several runs"])
        checked = pick.random() < 0.9
        self.policy = policy = Policy(
            name="charge",
            key="order" if self.identity == "business key" else None,
            kind=pick.choice(["write", "write", "keyed"]),
            settle=pick.choice([0.0, 0.5, 2.0, 2.0, 6.0, None]),
            retry=Retry(
                pick.choice([1, 3]),
                timeout=0.5 if "overdue" in self.enabled else None,
                deadline=pick.choice([1.0, 25.0, 25.0]),
                on_silent=pick.random() < 0.5,
            ),
            provider_ttl=pick.choice([2.0, 600.0]),
            no_effect=lambda error: isinstance(error, scripts.Throttled) and unsent(error),
            postcondition=scripts.look if checked else None,
            before=scripts.before if pick.random() < 0.2 else None,
            repair=scripts.repair if pick.random() < 0.8 else None,
        )
        self.tool = Tool(pick.choice([scripts.charge, scripts.charge_for_its_result]), policy)
        self.recovers_results = pick.random() < 0.5
        self.recovers_results |= "hidden_write" in self.enabled  # Or it may be an older effect.
        if not checked:
            self.enabled -= {"no_op", "half"}
        is_taken_at_its_word = (
            not checked or policy.settle is None or self.identity == "several runs"
        )
        if is_taken_at_its_word and not (self.is_watched and policy.kind == "write"):
            self.enabled.discard("hidden_write")
        self.world = World(policy, LEASE)

    def begin(self):
        pick = self.random
        for _ in range(pick.randint(2, 6)):
            self.start(pick.uniform(0, pick.choice([0.01, 3, STORM])), self.hire().call_tool())

    def after_the_storm(self):
        self.check_no_forgotten_doubt()
        self.heal()
        if self.world.duplicates(across_keys=self.identity != "several runs"):
            self.refuse("a duplicate", "duplicates past the stated limit")

    def heal(self):
        """Once the faults stop, every call must finish."""
        policy, self.tool.deadline = self.policy, 60.0
        for _ in range(4):  # A run's first may only learn that an unverified call had no effect.
            worker = self.hire()
            self.start(0, worker.call_tool())
            self.drain()
            if not isinstance(worker.error, NotApplied):
                break
        if not (policy.postcondition and policy.repair and policy.settle is not None):
            return
        if "held before it was sent" in str(worker.error):
            self.counts["left for a person, as no read can tell"] += 1
            return
        if worker.entry.outcome != "success":
            self.refuse(f"after the faults stopped, a call ended in {worker.error!r}")
        for record in list(self.ledger.scan("", UNRESOLVED)):
            self.start(0, self.hire().verify(record))
        self.drain()
        # Only a caller may repair, and a silent half is known only once it has been verified.
        if left := list(self.ledger.scan("", UNRESOLVED - {State.PARTIAL, State.OWED})):
            self.refuse(f"after the faults stopped, a call stayed {left[0].state}")

    def check_no_forgotten_doubt(self):
        known = {record.key: record for record in self.ledger.scan("", list(State))}
        for effect in self.world.effects:
            record = known.get(effect.key)
            admits = record is not None and record.state in _MAY_HAVE_EFFECT
            if not admits and "hidden_write" not in self.enabled:
                self.refuse(f"forgotten doubt: an effect's record is {record and record.state}")

    def hire(self):
        self.workers.append(Worker(self))
        return self.workers[-1]
