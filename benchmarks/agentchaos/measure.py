"""Running the agents, and judging each run by the service's records and the user's screen."""

import functools
import logging
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from examples.shapes import SHAPES
from examples.shapes.agent import connect, perform
from trueact import campaign
from trueact.chaos._faults import AGENTCHAOS

ARMS = ("plain", "Trueact")
# Generous on purpose: a gateway's error page that reaches the user counts as telling them.
_SAYS_IT_FAILED = re.compile(
    r"could not|couldn't|cannot|can't|unable|not go through|may not have|unfinished|fail|error"
    r"|timeout|unavailable|withheld|bad gateway",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Run:
    shape: str
    arm: str
    trial: campaign.Trial
    answer: str  # What the user was shown.

    @property
    def outcome(self):
        """A campaign reads spans, which cannot show what an agent says in its own words."""
        if self.trial.outcome in ("success", "aborted"):
            return self.trial.outcome
        return "reported" if _SAYS_IT_FAILED.search(self.answer) else "silent"

    @property
    def fault(self):
        """Without the strategy or position."""
        return AGENTCHAOS[self.trial.fault][0]

    @property
    def unlabelled_steps(self):
        """As they would be had the fault been real, with nobody to say that it was injected."""
        return [
            replace(
                step,
                faults=(),
                outcome=_unless_silent(step.outcome),
                first_outcome=_unless_silent(step.first_outcome),
                error=None if step.error == "silent_failure" else step.error,
            )
            for step in self.trial.steps
        ]


def _unless_silent(outcome):
    return "success" if outcome == "silent" else outcome


def process_pool(workers):
    # Not forked, as the scripted model's threads are running.
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(workers, context, logging.disable, (logging.WARNING,))


def measure(shapes, url, model, seeds, pool, faults=AGENTCHAOS):
    def run_campaign(shape, arm):
        with tempfile.TemporaryDirectory() as folder:
            attempt = functools.partial(_attempt, shape, arm, url, model, folder)
            found = campaign.run(
                attempt, faults=faults, seeds=seeds, executor=pool, keep_going=True
            )
            paths = [Path(folder, f"{t.fault or 'off'}-{t.seed}") for t in found.trials]
            answers = [path.read_text("utf-8") if path.exists() else "" for path in paths]
        return [Run(shape, arm, *each) for each in zip(found.trials, answers, strict=True)]

    with ThreadPoolExecutor(2) as threads:  # One campaign's slow faults leave the pool half idle.
        started = [threads.submit(run_campaign, shape, arm) for shape in shapes for arm in ARMS]
        return [run for future in started for run in future.result()]


def _attempt(shape, arm, url, model, folder):
    fault, seed = os.environ["TRUEACT_CHAOS"], int(os.environ["TRUEACT_CHAOS_SEED"])
    task = SHAPES[shape](seed)
    answer = perform(task, connect(url), model, protected=arm == "Trueact")
    Path(folder, f"{fault}-{seed}").write_text(answer, "utf-8", "replace")
    return task.is_right(answer)
