"""The time to import, in fresh interpreters."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

DEPENDENCIES = "import wrapt, opentelemetry.sdk.trace, structlog\nfrom pydantic import BaseModel"


def seconds(code: str, folder: Path) -> float:
    timed = f"import time\nbegan = time.perf_counter()\n{code}\nprint(time.perf_counter() - began)"
    return float(_python(folder, "-c", timed).stdout)


def profile(code: str, folder: Path) -> dict[str, float]:
    """Shares of the time, by package."""
    lines = _python(folder, "-X", "importtime", "-c", code).stderr
    spent: Counter[str] = Counter()
    for own, package in re.findall(r"(\d+) \| +\d+ \| +(\w+)", lines):
        is_standard = package in sys.stdlib_module_names
        spent["the standard library" if is_standard else f"`{package}`"] += int(own)
    return {place: each / spent.total() for place, each in spent.items()}


def _python(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Both sides get compiled bytecode, as after an installation.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, check=True
    )
