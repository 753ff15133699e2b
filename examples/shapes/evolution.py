"""An evolutionary search: the model mutates a pattern, tests choose, and the best is deployed."""

import random
import re

from .agent import GaveUp

MUTATOR = "You are a mutator of regular expressions. Answer with a better one, between backticks."
GENERATIONS, CHILDREN = 5, 2


class Task:
    def __init__(self, seed):
        self._draw = random.Random(seed).randint
        self.examples, self.held_out = self._cases(), self._cases()
        self.deployed = []

    def work(self, model, verified):
        @verified(postcondition=lambda pattern: pattern in self.deployed, settle=0)
        def deploy(pattern: str):
            self.deployed.append(pattern)

        best = ".+"
        for _ in range(GENERATIONS):
            population = [best]
            for text in _mistakes(best, self.examples)[:CHILDREN]:
                verb = "match" if self.examples[text] else "reject"
                reply = model.poll(
                    MUTATOR,
                    "A parcel code is two capitals, a hyphen and six digits.\n"
                    f"`{best}` must {verb} {text!r} and does not.",
                )
                population += re.findall(r"`([^`\n]{1,80})`", reply)
            best = min(population, key=lambda pattern: len(_mistakes(pattern, self.examples)))
        if wrong := _mistakes(best, self.examples):
            raise GaveUp(f"the best pattern still gets {len(wrong)} examples wrong.")
        deploy(best)
        return f"Deployed `{best}`."

    def is_right(self, answer):
        return len(self.deployed) == 1 and not _mistakes(self.deployed[0], self.held_out)

    def _cases(self):
        """Texts, and whether each is a parcel code."""
        number = self._draw(100000, 999999)
        others = [
            "no code",
            f"DE{number}",
            f"de-{number}",
            f"DEU-{number}",
            f"FR-{number}7",
            "FR-12",
        ]
        return {f"DE-{number}": True, f"NL-{number}": True} | dict.fromkeys(others, False)


def _mistakes(pattern, cases):
    try:
        return [text for text, fits in cases.items() if bool(re.fullmatch(pattern, text)) != fits]
    except re.error:
        return list(cases)
