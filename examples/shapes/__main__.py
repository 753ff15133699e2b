"""Run one agent. The exit status is 0 if its task came out right."""

import argparse
import sys

import trueact

from . import SHAPES, scripted
from .agent import connect, perform

parser = argparse.ArgumentParser("python -m examples.shapes", description=__doc__)
parser.add_argument("shape", choices=SHAPES)
parser.add_argument("--plain", action="store_true", help="leave Trueact's protection out")
parser.add_argument("--task", type=int, default=1, help="another number gives other ids and sums")
parser.add_argument("--url", help="an OpenAI-compatible endpoint; its key goes in OPENAI_API_KEY")
parser.add_argument("--model", help="the model's name there")
options = parser.parse_args()
if (options.url is None) != (options.model is None):
    parser.error("--url and --model go together")

trueact.instrument()  # For chaos and spans. It protects nothing in the plain agents.
task = SHAPES[options.shape](options.task)
with scripted.unless(options.url) as url:
    answer = perform(task, connect(url), options.model or "scripted", protected=not options.plain)
is_right = task.is_right(answer)
print(answer)
print(f"The task came out {'right' if is_right else 'wrong'}.", file=sys.stderr)
sys.exit(0 if is_right else 1)
