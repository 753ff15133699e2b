"""Prints the tables of docs/agentchaos.md."""

import argparse

from examples.shapes import SHAPES, scripted

from .measure import measure, process_pool
from .tables import report

parser = argparse.ArgumentParser("python -m benchmarks.agentchaos", description=__doc__)
parser.add_argument("--url", help="an OpenAI-compatible endpoint; its key goes in OPENAI_API_KEY")
parser.add_argument("--model", help="the model's name there")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--workers", type=int, default=6, help="processes; some faults only wait")
options = parser.parse_args()
if (options.url is None) != (options.model is None):
    parser.error("--url and --model go together")
if min(options.seeds, options.workers) < 1:
    parser.error("--seeds and --workers start at 1")

with scripted.unless(options.url) as url, process_pool(options.workers) as pool:
    runs = measure(SHAPES, url, options.model or "scripted", options.seeds, pool)
print(report(runs))
