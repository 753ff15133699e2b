"""Runs one command, and outlasts it just long enough to end all that it started.

It is a script: `_keeper.py SECONDS COMMAND...`, started in a session of its own. It prints how the
command ended. Its input closes when the campaign stops or is killed, which ends the command too.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

_SET_CHILD_SUBREAPER = 36


def _wait(command: list[str], seconds: float) -> str:
    deadline = time.monotonic() + seconds
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        return f"unstarted {error.strerror}"
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # Adopted ones too, or they would linger.
            if ended[0] == child.pid:
                return f"status {os.waitstatus_to_exitcode(ended[1])}"
        if time.monotonic() > deadline:
            return "overdue"
    return "stopped"


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_descendants() -> None:
    """Each one's children become ours as it dies. A child's id is not reused until we reap it."""
    beyond_reach: set[int] = set()
    while children := {*_children()} - beyond_reach:
        for child in children:
            try:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            except OSError:  # It runs as another user.
                beyond_reach.add(child)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # A script may signal its whole group.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        ending = _wait(sys.argv[2:], float(sys.argv[1]))
        if sys.platform == "linux":
            _end_descendants()
        print(ending, flush=True)
    finally:
        if os.getsid(0) == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
