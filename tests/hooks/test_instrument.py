"""Installing the hooks: by `instrument`, `trueact run` and `opentelemetry-instrument`."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import trueact
from tests.support.command import command
from tests.support.telemetry import ROOT, run_fresh, run_script, spans_in
from trueact._instrument.launch import instrumenting

TRUEACT_RUN = [sys.executable, "-m", "trueact", "run", "--"]
OTEL = [str(Path(sys.executable).with_name("opentelemetry-instrument"))]
FRAMEWORKS = (
    "agents autogen_agentchat autogen_core google.adk langchain langchain_core langgraph mcp"
    " pydantic_ai"
)

# A real AutoGen agent that never mentions Trueact. Its scripted model asks for one charge twice.
AGENT = """
import asyncio
from autogen_agentchat.agents import AssistantAgent
from tests.integrations.autogen.model import ScriptedModel
from tests.integrations.contract import Use

def count_charges():
    charges, use = [], [Use("charge", {"order": "a"})]

    def charge(order: str) -> str:
        charges.append(order)
        return "receipt"

    model = ScriptedModel(use, use, "Done.")
    agent = AssistantAgent("clerk", model, tools=[charge], max_tool_iterations=3)
    asyncio.run(agent.run(task="Pay."))
    print(len(charges))
"""
INSTRUMENT = "import trueact; trueact.instrument(policies={'charge': trueact.Policy()})"


def launch(*command, path=ROOT, input=None, **variables):
    environment = os.environ | {"PYTHONPATH": str(path)} | variables
    return subprocess.run(
        command, env=environment, input=input, capture_output=True, text=True, timeout=120
    )


def launch_hooked(*command, path=ROOT):
    """In the environment that `trueact run` gives, without the time that it takes to start."""
    return launch(*command, **instrumenting({"PYTHONPATH": str(path)}))


def python(code):
    return sys.executable, "-c", code


@pytest.fixture(params=["module", "method"])
def odd_version(request, tmp_path):
    """A folder with a version of AutoGen that lacks something that is hooked."""
    package = tmp_path / "autogen_core"
    package.mkdir()
    (package / "__init__.py").touch()
    if request.param == "method":
        (package / "tools.py").write_text("class BaseTool: ...")
    return tmp_path


# instrument()


def test_it_works_before_the_import_and_twice_and_is_undone():
    out, _ = run_script(
        INSTRUMENT,
        AGENT,
        """
        count_charges()
        hook = vars(AssistantAgent)["on_messages_stream"]
        trueact.instrument()
        assert vars(AssistantAgent)["on_messages_stream"] is hook
        count_charges()
        trueact.uninstrument()
        assert type(vars(AssistantAgent)["on_messages_stream"]) is type(count_charges)
        count_charges()
        """,
        INSTRUMENT,
        "count_charges()",
    )
    assert out.split() == ["1", "1", "2", "1"]


def test_uninstrument_before_the_import_leaves_the_framework_alone():
    check = 'assert type(vars(AssistantAgent)["on_messages_stream"]) is type(count_charges)'
    out, _ = run_script(INSTRUMENT, "trueact.uninstrument()", AGENT, check, "count_charges()")
    assert out.split() == ["2"]


def test_it_imports_no_framework():
    loaded = f"import sys; print([name for name in {FRAMEWORKS.split()} if name in sys.modules])"
    out, _ = run_fresh(INSTRUMENT, loaded, "import autogen_core", loaded)
    assert out.splitlines() == ["[]", "['autogen_core']"]


def test_a_hook_that_cannot_be_installed_after_the_import_is_an_error(odd_version):
    importing = "try:\n import autogen_core.tools\nexcept ImportError: pass"
    _, err = run_script(importing, INSTRUMENT, status=1, PYTHONPATH=odd_version)
    assert "ConfigError: Cannot hook autogen_core" in err


def test_so_it_is_before_the_import_and_a_repeat_searches_only_new_packages(odd_version):
    out, err = run_script(
        "import sys; from trueact._instrument import patching",
        INSTRUMENT,
        "from unittest.mock import patch",
        "finder = patch.object(patching, 'PathFinder', wraps=patching.PathFinder).start()",
        "patching.instrument(); print(finder.find_spec.call_count)",
        f"sys.path.insert(0, {str(odd_version)!r})",
        "patching.instrument(); import autogen_core.tools",
        status=1,
    )
    assert out == "0\n"
    assert "ConfigError: Cannot hook autogen_core" in err


def test_a_misspelt_option_is_named():
    with pytest.raises(trueact.ConfigError, match="disclose"):
        trueact.instrument(disclos=True)


# Launchers


@pytest.mark.parametrize("launcher", [TRUEACT_RUN, OTEL, []], ids=["trueact", "otel", "none"])
def test_a_launcher_gives_an_unmodified_agent_chaos_and_outcomes(launcher, tmp_path):
    app, spans = tmp_path / "app.py", tmp_path / "spans.jsonl"
    app.write_text(f"{AGENT}\ncount_charges()")
    done = launch(
        *launcher, sys.executable, app, TRUEACT_CHAOS="no_op:times=1", TRUEACT_SPANS=str(spans)
    )
    assert (done.returncode, done.stdout) == (0, "1\n" if launcher else "2\n"), done.stderr
    if launcher:
        outcomes = [
            (each["name"], each["attributes"]["trueact.outcome"]) for each in spans_in(spans)
        ]
        reply = ("chat ScriptedModel", "success")
        assert outcomes == [
            *[reply, ("execute_tool charge", "silent"), reply],
            *[("execute_tool charge", "success"), reply],
            ("invoke_agent clerk", "success"),
        ]


@pytest.mark.parametrize("launcher", [TRUEACT_RUN, OTEL], ids=["trueact", "otel"])
@pytest.mark.parametrize("odd_version", ["module"], indirect=True)
def test_a_hook_that_cannot_be_installed_stops_the_program(launcher, odd_version):
    done = launch(*launcher, *python("import autogen_core.tools; print('ran')"), path=odd_version)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Cannot hook autogen_core" in done.stderr


def test_arguments_streams_and_exit_status_are_the_programs():
    program = python("import sys; print(sys.argv[1:], input()); sys.exit(7)")
    done = launch(*TRUEACT_RUN[:-1], *program, "--help", "-I", "a b", input="typed")
    assert (done.returncode, done.stdout, done.stderr) == (7, "['--help', '-I', 'a b'] typed\n", "")


def test_signals_are_the_programs():
    program = "sh", "-c", "sh -c 'kill -PIPE $$'; echo $$ $?; exec sleep 100"
    with subprocess.Popen([*TRUEACT_RUN, *program], stdout=subprocess.PIPE) as process:
        pid, piped = map(int, process.stdout.readline().split())
        process.terminate()
    assert (pid, process.returncode) == (process.pid, -signal.SIGTERM)
    assert piped == 128 + signal.SIGPIPE


@pytest.mark.parametrize("ending", ["", "raise ValueError('mine')", "import not_there"])
def test_the_users_own_sitecustomize_still_runs(tmp_path, ending):
    (tmp_path / "sitecustomize.py").write_text(f"import builtins; builtins.mine = 1\n{ending}")
    program = python("import sys; print(mine, 'trueact_autogen._patches' in sys.modules)")
    done = launch_hooked(*program, path=tmp_path)
    assert done.stdout == "1 True\n"
    assert ("Error in sitecustomize" in done.stderr) == bool(ending)


def test_a_python_without_trueact_stops_unless_the_program_started_it(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    other = [str(tmp_path / "other/bin/python"), "-c", "print('ran')"]
    done = launch_hooked(*other)
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot import Trueact" in done.stderr

    worker = list(python("import sys; print('trueact_autogen._patches' in sys.modules)"))
    parent = python(f"import subprocess; subprocess.run({other}); subprocess.run({worker})")
    done = launch_hooked(*parent)
    assert (done.stdout, done.stderr) == ("ran\nTrue\n", "")


@pytest.mark.parametrize(
    ("program", "status", "words"),
    [
        (["no-such-program"], 127, "Cannot run 'no-such-program'"),
        ([__file__], 126, "Permission denied"),
        ([sys.executable, "-I", "app.py"], 2, "-I would skip Trueact's hooks"),
        ([sys.executable, "-W", "error", "-uE", "app.py"], 2, "-E would skip Trueact's hooks"),
    ],
)
def test_a_command_that_cannot_be_run_with_hooks_is_refused(program, status, words, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # This process keeps its handlers.
    done = command("run", "--", *program)
    assert (done.exit_code, words in done.stderr) == (status, True)
