"""A campaign's trials, each in a new process that starts quickly."""

from tests.support.python import python
from trueact.campaign import _command

_START = "from trueact._instrument.launch import instrument_or_exit; instrument_or_exit()\n"


def start_trials_quickly(monkeypatch):
    """For a command that is `python -c CODE`. It runs with no keeper, and so with no time limit."""

    def run(command, lifeline, output, environment):
        done = python("-c", _START + command.words[2], env=environment)
        with output.open("a") as file:
            file.write(done.stdout + done.stderr)
        return _command._ending("status", str(done.returncode))

    monkeypatch.setattr(_command, "_run", run)
