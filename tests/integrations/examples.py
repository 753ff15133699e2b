import contextlib
import io
import runpy
import sys

import pytest

from tests.support.telemetry import ROOT


def run_example(name, *arguments, chaos="off"):
    """What it prints as `__main__`, in this process, which has its framework loaded already."""
    path = str(ROOT / "examples" / name)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(sys, "argv", [path, *arguments])
        patch.setattr("trueact._core.application.noted", None)
        patch.setenv("TRUEACT_CHAOS", chaos)
        patch.setenv("no_proxy", "127.0.0.1")
        runpy.run_path(path, run_name="__main__")
    return out.getvalue()
