"""Prints the tables of docs/consensus.md, and draws its chart."""

import argparse
from pathlib import Path

from . import chart, paper, solvers

parser = argparse.ArgumentParser("python -m benchmarks.consensus", description=__doc__)
parser.add_argument("folder", type=Path, help="holds cp-wbft and gsm8k")
folder = parser.parse_args().folder
for needed in (paper.PROBE, paper.PROMPT, solvers.FILE):
    if not (folder / needed).exists():
        parser.error(f"{folder / needed} is missing")
questions = solvers.read(folder)
print(paper.report(folder), solvers.report(questions), chart.report(questions), sep="\n\n")
