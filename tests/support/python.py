"""A new Python process that need not import Trueact, which is most of what starting one costs.

It is forked from an interpreter that has done those imports and nothing else. It runs its exit
hooks, but skips the last collection of garbage. To test that, or imports, use `subprocess`.
"""

import functools
import gc
import json
import multiprocessing.util
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

_IMPORTED = (
    *("opentelemetry.sdk.metrics", "opentelemetry.sdk.trace"),
    *("trueact._agents.dispatch", "trueact.cli", "trueact.recovery"),
)
_one_at_a_time = threading.Lock()


def python(*words, cwd=None, env=None):
    """Like `subprocess.run([sys.executable, *words], capture_output=True, text=True, ...)`."""
    with _one_at_a_time, tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("out", "err")]
        order = [words, cwd or os.getcwd(), dict(os.environ if env is None else env), outputs]
        parent = _parent(os.getpid())
        try:
            print(json.dumps(order, default=str), file=parent.stdin, flush=True)
            status = int(parent.stdout.readline())
        except BaseException:  # Such as the test's time limit.
            os.killpg(parent.pid, signal.SIGKILL)
            _parent.cache_clear()
            raise
        return subprocess.CompletedProcess(words, status, *(each.read_text() for each in outputs))


@functools.cache
def _parent(_for_process):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TRUEACT_", "OTEL_"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    words = [sys.executable, "-P", "-c", Path(__file__).read_text()]  # No application's file.
    parent = subprocess.Popen(words, env=kept | {"PYTHONPATH": ""}, process_group=0, **pipes)
    # Unlike `atexit`, this runs in a forked worker too.
    multiprocessing.util.Finalize(None, lambda: (parent.kill(), parent.wait()), exitpriority=0)
    return parent


def _fork_for_each_order():
    for name in _IMPORTED:
        __import__(name)

    os.register_at_fork(after_in_child=gc.freeze)
    for line in sys.stdin:
        if not (child := os.fork()):
            return _become(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    return None


def _become(words, cwd, env, outputs):
    for number, path in enumerate([os.devnull, *outputs]):
        with open(path, "ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    first, *rest = words
    own = [] if env.get("PYTHONSAFEPATH") else [os.path.abspath(os.path.dirname(first))]
    sys.path[:0] = [*own, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _fork_for_each_order()
