"""Which ledger an application gets when no setting names one."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import pytest

import trueact
from tests.cli.test_calls import invoke
from trueact import ConfigError, InDoubt
from trueact._core import application, settings
from trueact._core.application import Application
from trueact._decorator.configure import restored
from trueact._ledger.default import default_ledger
from trueact._ledger.urls import current_ledger

TOOLS = """
import os, trueact

@trueact.verified(key="order")
def pay(order):
    with open(os.environ["BOOKS"], "a") as books:
        print(order, file=books)
    raise TimeoutError

def main():
    try:
        pay("A7")
    except trueact.InDoubt:
        pass

if __name__ == "__main__":
    main()
"""


@pytest.fixture(autouse=True)
def no_setting(tmp_path, monkeypatch):
    monkeypatch.delenv("TRUEACT_LEDGER")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BOOKS", str(tmp_path / "books"))
    monkeypatch.setattr(application, "noted", None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def at(tmp_path):
    def make(name):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        return tmp_path / name

    return make


@pytest.fixture
def sends(at):
    """Whether a new process of the application in that folder sends the one payment."""
    sent = []

    @trueact.verified(key="order")
    def pay(order):
        sent.append(order)

    def start(folder, cwd="elsewhere", released=False, **known):
        os.chdir(at(cwd))
        application.noted, before = Application(folder and at(folder), **known), len(sent)
        with restored():
            if released:
                trueact.configure(ledger="sqlite:///.trueact/ledger.db")
            pay("A7")
        return len(sent) > before

    return start


class TestANewLedger:
    def test_it_goes_with_the_application_and_is_announced_once(self, sends, caplog):
        assert [sends("shop", cwd) for cwd in ("a", "shop", "shop/b")] == [True, False, False]
        assert caplog.text.count("trueact.ledger_created") == 1

    def test_two_applications_never_share_one(self, sends, at):
        (at("home") / "requirements.txt").touch()
        assert sends("home/shop", "home/shop")
        assert sends("home/mail", "home/shop")
        assert sends("home/shop/plugin", "home/shop")
        assert sends(None, package="shop")
        assert sends(None, package="mail")

    def test_the_scripts_of_one_project_do(self, sends, at):
        (at("shop") / "pyproject.toml").touch()
        assert [sends("shop/src"), sends("shop/scripts")] == [True, False]
        assert [sends("mail"), sends("mail/scripts", tools=at("mail"))] == [True, False]

    @pytest.mark.parametrize(
        "folders",
        [
            ("release-1", "release-2", "other/release-1"),
            ("shop/releases/20260101/api", "shop/releases/9fceb02/api", "shop/releases/2/mail"),
        ],
    )
    def test_it_outlives_the_folder_of_a_release(self, sends, at, folders):
        first, second, other = folders
        assert sends(first, first)
        shutil.rmtree(at(first))
        assert (sends(second, second), sends(other, other)) == (False, True)

    def test_a_read_only_application_keeps_it_in_the_home_folder(self, sends, at, monkeypatch):
        with monkeypatch.context() as as_a_user:
            as_a_user.setattr(os, "access", lambda path, mode: Path(path).name != "shop")
            assert sends("shop")
        assert not sends("shop", "shop")
        assert (list(at("shop").iterdir()), len(list(at("home").rglob("ledger.db")))) == ([], 1)


class TestALedgerOfTheRelease:
    def test_once_met_it_is_found_from_any_directory(self, sends):
        assert sends("shop", "var", released=True)
        assert [sends("shop", "var"), sends("shop"), sends("shop", "shop")] == [False] * 3

    @pytest.mark.parametrize(("old", "new"), [("shop", "shop"), ("release-1", "release-2")])
    def test_it_is_found_beside_the_code(self, sends, old, new):
        assert [sends(old, old, released=True), sends(new)] == [True, False]

    def test_one_that_has_gone_is_not_replaced_by_an_empty_one(self, sends, at):
        assert [sends("shop", "var", released=True), sends("shop", "var")] == [True, False]
        shutil.rmtree(at("var"))
        with pytest.raises(ConfigError, match=r"var/\.trueact/ledger\.db, which is gone"):
            sends("shop")

    def test_one_that_turns_up_beside_a_new_one_is_refused(self, sends):
        assert [sends("shop", "var", released=True), sends("shop")] == [True, True]
        with pytest.raises(ConfigError, match="Either may know of a call"):
            sends("shop", "var")

    @pytest.mark.parametrize("has_run_before", [True, False])
    def test_an_application_keeps_its_own_beside_a_neighbour(self, sends, at, has_run_before):
        (at("repo") / ".git").touch()
        assert sends("repo/mail", "repo/mail", released=True)
        assert not has_run_before or sends("repo/shop", "repo/shop", released=True)
        assert sends("repo/shop", "repo/shop") != has_run_before
        for cwd in ("elsewhere", "repo/mail"):
            assert not sends("repo/mail", cwd)
            assert default_ledger().path == f"{at('repo/mail')}/.trueact/ledger.db"

    def test_its_path_may_be_mended_by_hand(self, sends, at):
        assert [sends("shop", "var", released=True), sends("shop", "var")] == [True, False]
        os.rename(at("var"), at("shop") / "var")
        (at("shop/.trueact") / "ledger.path").write_text("")
        with pytest.raises(ConfigError, match="is empty"):
            sends("shop")
        text = "\ufeff../var/.trueact/ledger.db \r\n\r\n"
        (at("shop/.trueact") / "ledger.path").write_bytes(text.encode())
        assert not sends("shop")

    def test_of_two_each_directory_keeps_its_own(self, sends, caplog, at):
        assert [sends("shop", cwd, released=True) for cwd in "ab"] == [True, True]
        assert [sends("shop", cwd) for cwd in "ab"] == [False, False]
        assert f"'trueact.two_ledgers' used='{at('b')}" in caplog.text


def test_a_command_in_a_subfolder_finds_it_and_says_which(at, monkeypatch):
    application.noted = Application(at("shop"))

    @trueact.verified(key="order")
    def pay(order):
        raise TimeoutError

    with restored(), pytest.raises(InDoubt):
        pay("A7")
    monkeypatch.setattr(application, "look", lambda module: Application())
    application.noted = None
    with restored():
        os.chdir(at("shop/docs"))
        said = invoke("calls", "list")
    assert "in_doubt" in said
    assert f"Ledger: {at('shop')}/.trueact/ledger.db" in said
    os.chdir(at("mail"))
    assert "There is no ledger" in invoke("calls", "list", status=2)
    assert list(at("mail").iterdir()) == []


class TestRealProcesses:
    def python(self, *arguments, cwd, path=""):
        variables = os.environ | {"PYTHONPATH": str(path)}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def test_a_script_a_launcher_and_the_command_line_agree(self, at):
        (script := at("shop") / "app.py").write_text(TOOLS)
        (launcher := at("venv/bin") / "serve").write_text("import app; app.main()")
        self.python(script, cwd=at("a"))
        self.python(launcher, cwd=at("b"), path=at("shop"))
        listed = self.python("-m", "trueact", "calls", "list", "--app", script, cwd=at("c"))
        assert ("in_doubt" in listed, Path("books").read_text()) == (True, "A7\n")
        assert sorted(os.listdir("shop/.trueact")) == [
            *(".gitignore", "application", "ledger.db", "ledger.db-lock")  # No log is left.
        ]

    def test_an_installed_application_is_known_by_its_package(self, at):
        (at("one/site-packages/shop") / "tools.py").write_text(TOOLS)
        (at("one/site-packages") / "serve.py").write_text("import shop.tools as t; t.main()")
        shutil.copytree("one", "two")
        self.python("-m", "shop.tools", cwd=at("a"), path=at("one/site-packages"))
        self.python("-m", "serve", cwd=at("b"), path=at("two/site-packages"))
        assert Path("books").read_text() == "A7\n"
        assert Path("home/.local/state/trueact/shop/ledger.db").exists()


class TestWhoseCodeItIs:
    """Under a launcher that shows nothing of the application, and with no import under way."""

    @pytest.fixture
    def load(self, at, monkeypatch):
        def run(file, name, source, spec=None):
            module = ModuleType(name)
            module.__file__ = str(at(os.path.dirname(file)) / os.path.basename(file))
            module.__spec__ = ModuleSpec(spec or name, None)
            monkeypatch.setitem(sys.modules, name, module)
            exec(f"import trueact\n{source}", vars(module))
            return module

        run("venv/bin/launcher", "__main__", "")
        return run

    @pytest.mark.parametrize(
        "making",
        [
            "trueact._agents.options.Options({'pay': trueact.Policy()})",
            "trueact.verified(library.send)",
            "trueact.consensus.Panel([library.send])",
        ],
    )
    def test_it_is_whoever_calls_trueact(self, load, at, monkeypatch, making):
        monkeypatch.setattr("trueact._engine.registry.policies_in_use", False)
        load("site-packages/library.py", "library", "def send(order): pass")
        imports = "import library, trueact.consensus, trueact._agents.options"
        source = f"{imports}\nstart = lambda: {making}"
        found = []
        for folder in ("shop", "site-packages"):
            application.noted = None
            with ThreadPoolExecutor() as pool:
                pool.submit(load(f"{folder}/shop.py", "shop", source).start).result()
            found.append(application.noted)
        assert found == [Application(at("shop"), at("shop")), Application(package="shop")]

    def test_an_integration_is_never_the_application(self):
        ours = (Path(__file__).parents[2] / "integrations").glob("trueact_*")
        assert {"trueact", *(each.name for each in ours)} == application._OURS

    def test_a_command_that_defines_a_tool_is_no_launcher(self, load, at):
        with ThreadPoolExecutor() as pool:
            pool.submit(load, "shop/bin/worker", "worker", TOOLS).result()
        assert application.noted.entry == at("shop/bin")

    def test_a_spawned_child_agrees_with_its_parent(self, load):
        sys.modules["__main__"].load = lambda: load("site-packages/shop.py", "shop", TOOLS)
        source = "import __main__; __main__.load()"
        with ThreadPoolExecutor() as pool:
            pool.submit(load, "site-packages/serve.py", "__mp_main__", source, "serve").result()
        assert application.noted == Application(package="shop")


@pytest.mark.parametrize("is_left_there", [False, True])
def test_a_relative_url_starts_where_the_process_did(at, monkeypatch, is_left_there):
    monkeypatch.setenv("TRUEACT_LEDGER", url := "sqlite:///calls.db")
    monkeypatch.setitem(settings._began_in, url, str(at("start")))
    os.chdir(at("later"))
    if is_left_there:
        Path("calls.db").touch()
    with closing(current_ledger()) as ledger:
        os.chdir(at("last"))
        ledger.read("a")
    assert Path(ledger.path) == at("later" if is_left_there else "start") / "calls.db"
