"""The real command, in a process of its own, on a line-based file and on ten times as much."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .corpus import DEVELOPED_ON, SPECS

# A child's `ru_maxrss` begins at its parent's size, so the child reports its own peak.
_COMMAND = """
import atexit, runpy, sys
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
runpy.run_module("trueact", run_name="__main__")
"""


def rows(folder: Path) -> Iterator[tuple[object, ...]]:
    runs = json.loads((folder / DEVELOPED_ON[0]).read_text())
    lines = "".join(json.dumps({"messages": run["traj"]}) + "\n" for run in runs)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "traces.jsonl")
        for name, options in (("none", []), ("airline", ["--spec", str(SPECS / "airline.toml")])):
            for copies in (3, 30):
                file.write_text(lines * copies)
                count = len(runs) * copies
                cpu, wall, peak = _audit(file, options, count)
                size = f"{file.stat().st_size / 1e6:.0f}"
                yield name, count, size, f"{cpu:.1f}", f"{wall:.1f}", round(count / cpu), peak


def _audit(file: Path, options: list[str], count: int) -> tuple[float, float, int]:
    before, start = os.times(), time.perf_counter()
    command = [sys.executable, "-c", _COMMAND, "audit", str(file), "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    wall, after = time.perf_counter() - start, os.times()
    if json.loads(done.stdout)["traces"] != count:
        sys.exit("The command did not read every trace")
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) // 1024
    return sum(after[2:4]) - sum(before[2:4]), wall, peak
