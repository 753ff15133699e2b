import io
import re
import runpy

import pytest

from tests.examples.scripts import EXAMPLES


@pytest.mark.parametrize("typed", ["y\n", ""], ids=["yes", "nobody"])
def test_it_waits_falls_back_and_asks(typed, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    with runpy.run_path(EXAMPLES / "weekly_report.py", run_name="__main__")["server"] as server:
        server.shutdown()
    before, after = capsys.readouterr().out.split("[y/N]")

    first, second = map(float, re.findall(r"([\d.]+) s: 429 /sales", before))
    assert second - first > 0.85  # `Retry-After: 1`, printed to a tenth.
    assert "200 /snapshot" in before
    assert "/all-returns" not in before
    assert re.search(r"sales failed, so it gave data from nightly_snapshot.*9 hours old", after)
    assert ("200 /all-returns" in after) == ('"north":7' in after) == bool(typed)
    assert ("returns did not go through" in after) == (not typed)
