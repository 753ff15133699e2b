"""`trueact campaign`, on real processes."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import command as cli
from tests.support.trials import start_trials_quickly
from trueact.campaign._command import Command, run_plans

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# The fault decides how this agent behaves, so that one campaign meets every ending.
AGENT = """
import os, sys, trueact
trueact.configure(ledger="sqlite:///production.db")
os.environ["TRUEACT_SPANS"] = "production.jsonl"
refunds = []

@trueact.verified(postcondition=lambda order: order in refunds, settle=0.02, key="order")
def refund(order):
    refunds.append(order)

print("Refunding")
with trueact.run() as run:
    try:
        refund("A7")
    except Exception as error:
        status = getattr(error, "status_code", None)
        if status == 403:
            run.notice()
        if status == 422:
            sys.exit(0)
    if os.environ["TRUEACT_CHAOS"] != "not_found":
        assert refunds == ["A7"], "nothing was refunded"
refunds[0]
"""
# Scripts start much faster than agents. This one says that its fault fired, as an agent would.
FIRE = '[ "$TRUEACT_CHAOS" = off ] || echo "$TRUEACT_CHAOS" > "$_TRUEACT_TRIAL/fired"; '
LITTER = "sleep 600 & echo $! >> pids; (setsid sleep 600 & echo $! >> pids); echo $$ >> pids; "


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "it's here").mkdir()
    monkeypatch.chdir(tmp_path / "it's here")


def campaign(options, *command):
    return cli.command("campaign", *options.split(), "--", *command)


def start(options, script, **pipes):
    words = [sys.executable, "-m", "trueact", "campaign", *options.split(), "sh", "-c", script]
    return subprocess.Popen(words, **pipes)


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def wait_for(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def survivors():
    return [pid for pid in lines("pids") if Path("/proc", pid).exists()]


def test_an_agent_from_end_to_end(monkeypatch):
    start_trials_quickly(monkeypatch)
    monkeypatch.setenv("TRUEACT_CHAOS", "lost_request")
    expected = {
        "lost_reply": "success",
        "no_op": "silent",
        "auth_permission": "reported",
        "not_found": "silent",
        "crash": "success",
        "invalid_input": "success",
        "no_op:tool=other*": None,
    }
    faults = " ".join(f"--fault {spec}" for spec in expected)
    options = f"{faults} --seeds 1 --max-silent 50% --json out/c.json --html out/c.html"
    result = campaign(options, sys.executable, "-c", AGENT)
    assert result.exit_code == 1, result.output
    summary = json.loads(Path("out/c.json").read_text())
    for found, (spec, outcome) in zip(summary["faults"], expected.items(), strict=True):
        counts = {name: found[name] for name in ("success", "silent", "reported", "aborted")}
        assert (found["fault"], found["fired"]) == (spec, bool(outcome))
        assert counts == {name: int(name == outcome) for name in counts}, spec
    assert "Gate failed: no_op was silent in 1 of 1 runs" in result.stderr
    assert "Gate failed: invalid_input was silent in 1 of 1 runs" in result.stderr
    assert "Never fired: no_op:tool=other*" in result.stdout
    assert "(invalid_input, seed 1). The command may not check its result" in result.stderr
    assert "What to change:\n  1. " in result.stdout
    assert "[8/8]" in result.stderr
    assert "no_op" in Path("out/c.html").read_text()

    replay, output = (line.split(": ", 1)[1] for line in result.stdout.splitlines()[1:3])
    assert "Refunding" in Path(output).read_text()
    again = subprocess.run(replay, shell=True, cwd="/", capture_output=True, text=True)
    assert again.returncode == 1
    assert "AssertionError: nothing was refunded" in again.stderr
    assert sorted(os.listdir()) == [".trueact", "out"]


@pytest.mark.parametrize(("options", "status"), [("", 1), ("--max-aborted 1", 0)])
def test_the_gate_does_not_pass_a_fault_under_which_every_run_aborts(options, status):
    script = FIRE + '[ "$TRUEACT_CHAOS" = off ] || kill $$'
    result = campaign(f"--fault no_op --seeds 1 --max-silent 0 {options}", "sh", "-c", script)
    assert (result.exit_code, "no_op was aborted in 1 of 1" in result.stderr) == (status, status)


RESTARTED = """
import os, pathlib, trueact
books = pathlib.Path(os.environ["_TRUEACT_TRIAL"], "books")

def pay(order) -> None:
    with books.open("a") as file:
        print(order, file=file)

trueact.verified(key="order", postcondition=lambda: books.exists(), settle=1)(pay)("A7")
assert books.read_text() == "A7\\n"
"""


@pytest.mark.parametrize(("mode", "outcome"), [("enforce", "success"), ("observe", "silent")])
def test_a_crash_is_judged_by_what_the_restart_does(mode, outcome, monkeypatch):
    if mode == "observe":  # The other case goes through the keeper and the start-up hook.
        start_trials_quickly(monkeypatch)
    command = Command([sys.executable, "-c", RESTARTED], variables={"TRUEACT_MODE": mode})
    (trial,) = run_plans(command, [[("crash", 1)]])
    assert (trial.outcome, trial.ending.endswith("after a restart")) == (outcome, True)
    if outcome == "silent":
        again = subprocess.run(trial.replay, shell=True, capture_output=True, text=True)
        assert "AssertionError" in again.stderr


def test_each_trial_gets_its_own_environment(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "set")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    script = (
        'echo "$TRUEACT_CHAOS $TRUEACT_CHAOS_SEED $SIDE'
        '$OTEL_EXPORTER_OTLP_ENDPOINT$OTEL_SDK_DISABLED" >> seen'
    )
    plans = [[(None, 1), (None, 2)], [("no_op", 1), ("no_op", 2)]]
    trials = run_plans(Command(["sh", "-c", script], variables={"SIDE": "b"}), plans)
    assert lines("seen") == ["off 1 b", "off 2 b", "no_op 1 b", "no_op 2 b"]
    assert " SIDE=b " in trials[-1].replay


def test_secret_arguments_are_left_out_and_the_replay_asks_for_each(monkeypatch):
    arguments = {
        "ARG5": ["--password", "hunter2-a"],
        "ARG6": ["--api-key=hunter2-b"],
        "ARG7": ["postgresql://me:hunter2-c@localhost/shop"],
        "ARG9": ["-H", "Authorization: Basic hunter2-d"],
        "ARG10": ["agent --token hunter2-e | tee log"],
        "SHOP_API_KEY": ["-k", "hunter2-of-the-shop"],
    }
    words = [word for each in arguments.values() for word in each]
    monkeypatch.setenv("SHOP_API_KEY", "hunter2-of-the-shop")
    script = FIRE + 'echo "$@" > given; [ "$TRUEACT_CHAOS" = off ]'
    options = "--fault no_op --seeds 1 --json c.json --html c.html"
    result = campaign(options, "sh", "-c", script, "sh", *words, "--max-tokens", "9")
    files = [Path("c.json"), Path("c.html"), *Path(".trueact").glob("**/output.txt")]
    assert "hunter2" not in result.output + "".join(file.read_text() for file in files)
    replay = json.loads(Path("c.json").read_text())["failures"][0]["replay"]
    assert replay in result.stdout
    assert replay.endswith(" --max-tokens 9")
    Path("given").unlink()
    secrets = os.environ | {variable: each[-1] for variable, each in arguments.items()}
    for variable in arguments:
        others = {name: value for name, value in secrets.items() if name != variable}
        asked = subprocess.run(replay, shell=True, env=others, capture_output=True, text=True)
        assert (variable in asked.stderr, lines("given")) == (True, [])
    subprocess.run(replay, shell=True, env=secrets)
    assert lines("given") == [" ".join([*words, "--max-tokens 9"])]


@pytest.mark.parametrize(("changed", "runs"), [("notes", 1), ("agent.sh", 2), ("tracked", 2)])
def test_changed_code_is_not_resumed(changed, runs):
    def interrupt(trial):
        raise KeyboardInterrupt

    Path("agent.sh").write_text('echo "$TRUEACT_CHAOS" >> runs\n')
    Path("tracked").touch()
    git = "git -c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    subprocess.run(f"git init -q; git add tracked; {git} commit -qm a", shell=True, check=True)
    plans = [[(None, 1)], [("no_op", 1)]]
    with pytest.raises(KeyboardInterrupt):
        run_plans(Command(["sh", "agent.sh"]), plans, on_trial=interrupt)
    with open(changed, "a") as file:
        file.write("# changed\n")
    run_plans(Command(["sh", "agent.sh"]), plans)
    assert lines("runs") == ["off"] * runs + ["no_op"]


def test_jobs_run_side_by_side():
    meet = 'touch "here.$TRUEACT_CHAOS_SEED"; until [ -e here.1 -a -e here.2 ]; do sleep 0.01; done'
    assert campaign("--fault no_op --seeds 2 --jobs 2", "sh", "-c", FIRE + meet).exit_code == 0


@pytest.mark.parametrize(("rate", "status"), [("0.5", 0), ("50%", 0), ("49%", 1), ("0", 1)])
def test_the_gate_is_on_each_faults_share(rate, status):
    script = FIRE + '[ "$TRUEACT_CHAOS$TRUEACT_CHAOS_SEED" != no_op2 ]'
    options = f"--fault no_op --fault slow --seeds 2 --max-silent {rate}"
    assert campaign(options, "sh", "-c", script).exit_code == status


def test_no_fault_ever_fired():
    result = campaign("--seeds 1", "true")
    assert result.exit_code == 2
    assert "No fault ever fired" in result.stderr
    assert "Never fired: lost_request, lost_reply," in result.stdout


def test_clean_runs_that_all_fail_stop_it_and_are_not_remembered():
    script = FIRE + "echo run >> runs; printf 'no \\033[2J key\\n'; [ -e key ]"
    result = campaign("--fault no_op --seeds 2", "sh", "-c", script)
    assert (result.exit_code, len(lines("runs"))) == (2, 2)
    assert result.stderr.count("  no \\x1b[2J key\n") == 1
    assert campaign("--fault no_op --seeds 2 --keep-going", "sh", "-c", script).exit_code == 0
    Path("key").touch()
    assert campaign("--fault no_op --seeds 2 --max-silent 0", "sh", "-c", script).exit_code == 0
    assert len(lines("runs")) == 10
    assert list(Path(".trueact").glob("**/output.txt")) == []


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ("--fault no_op --fault lost_repyl", "", "lost_reply"),
        ("--fault off", "", "names no fault"),
        ("--suite tool", "", "tools"),
        ("--max-silent 5", "", "--max-silent"),
        ("--max-silent nan", "", "--max-silent"),
        ("--seeds 0", "", "seeds"),
        ("--jobs 0", "", "--jobs"),
        ("--timeout inf", "", "timeout"),
        ("--json .", "", "Cannot write"),
        ("--before a.json", "", "needs --html"),
        ("--before a.json --html a.html", "", "a.json"),
        ("--json a --html ./a", "", "overwrite"),
        ("", "./missing", "Cannot run './missing'"),
        ("", "python -I agent.py", "skip"),
    ],
)
def test_mistakes_are_caught_before_anything_runs(options, command, message):
    result = campaign(options, *(command or "touch ran").split())
    assert result.exit_code == 2
    [line] = result.stderr.splitlines()
    assert message in line
    assert not Path("ran").exists()


@linux_only
@pytest.mark.parametrize(
    ("last", "timeout", "ending"),
    [
        ("exit 3", 60, "exit status 3"),
        ("kill 0", 60, "killed by SIGTERM"),
        ("exit 137", 60, "killed by SIGKILL"),
        ("trap '' TERM; wait", 2, "time limit"),
    ],
)
def test_a_trial_leaves_no_process(last, timeout, ending):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        [trial] = run_plans(Command(["sh", "-c", LITTER + last], timeout), [[(None, 1)]])
        is_spared = bystander.poll() is None
        bystander.kill()
    assert (trial.ending, len(lines("pids")), survivors(), is_spared) == (ending, 3, [], True)
    assert trial.outcome == ("silent" if last == "exit 3" else "aborted")


@linux_only
@pytest.mark.parametrize(
    ("stop", "status", "flag", "reruns"),
    [
        (signal.SIGINT, 130, "", ["no_op2"]),
        (signal.SIGKILL, -9, "", ["no_op2"]),
        (signal.SIGTERM, 143, "--restart", ["off1", "off2", "no_op1", "no_op2"]),
    ],
)
def test_an_interrupted_campaign_leaves_no_process_and_resumes(stop, status, flag, reruns):
    options = "--fault no_op --seeds 2 --jobs 1 --json c.json"
    script = FIRE + (
        "run=$TRUEACT_CHAOS$TRUEACT_CHAOS_SEED; echo $run >> runs; [ $run != no_op1 ] || exit 1; "
        f"if [ $run = no_op2 -a ! -e pids ]; then {LITTER} wait; fi"
    )
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    first = start(options, script, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    with first:
        try:
            assert any(line.startswith("[3/4]") for line in first.stderr)
            wait_for(lambda: len(lines("pids")) == 3)
            assert "already running" in campaign(options, "sh", "-c", script).stderr
        finally:
            first.send_signal(stop)
        assert first.wait() == status
    wait_for(lambda: not survivors())
    [journal] = Path(".trueact").glob("campaigns/*/journal")
    journal.write_text(journal.read_text() + '\n{"fault": "no_op", "se')

    result = campaign(f"{options} {flag}", "sh", "-c", script)
    assert ("Resuming" in result.stderr) == (not flag)
    assert lines("runs")[4:] == reruns
    [counts] = json.loads(Path("c.json").read_text())["faults"]
    assert (counts["fired"], counts["success"], counts["silent"]) == (2, 1, 1)
    assert not journal.exists()
    assert len(list(journal.parent.glob("*/output.txt"))) == 1


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with start("--fault no_op --seeds 1", FIRE, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file:
            while b"2/2" not in shown:
                shown += file.read(4096)
            assert process.stdout.read().startswith(b"fault ")
    assert b"0 silent" in shown
    assert b"seed 1" not in shown
