"""Prints the tables of docs/catch-rates.md."""

import argparse
from pathlib import Path

from .measure import report
from .recordings import TUNED_ON, read

parser = argparse.ArgumentParser("python -m benchmarks.replies", description=__doc__)
parser.add_argument("folder", type=Path, help="holds tau-bench, tau2-bench and openai-messages")
folder = parser.parse_args().folder
for needed in (f"tau-bench/{TUNED_ON}", "tau2-bench", "openai-messages/tau2-sft-test.jsonl"):
    if not (folder / needed).exists():
        parser.error(f"{folder / needed} is missing")
print(report(read(folder)))
