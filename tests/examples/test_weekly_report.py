import re
import subprocess
import sys

import pytest

from tests.examples.scripts import EXAMPLES


@pytest.mark.parametrize("typed", ["y\n", ""], ids=["yes", "nobody"])
def test_it_waits_falls_back_and_asks(typed):
    command = [sys.executable, EXAMPLES / "weekly_report.py"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = done.stdout.split("[y/N]")

    first, second = map(float, re.findall(r"([\d.]+) s: 429 /sales", before))
    assert second - first > 0.85  # `Retry-After: 1`, printed to a tenth.
    assert "200 /snapshot" in before
    assert "/all-returns" not in before
    assert re.search(r"sales failed, so it gave data from nightly_snapshot.*9 hours old", after)
    assert ("200 /all-returns" in after) == ('"north":7' in after) == bool(typed)
    assert ("returns did not go through" in after) == (not typed)
