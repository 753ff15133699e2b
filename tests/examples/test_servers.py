"""The set-up that the examples' tests stand on."""

import os
import shutil
from pathlib import Path

import httpx
import pytest

from tests.support import servers
from tests.support.python import python

ROOT = Path(__file__).parents[2]
MISSING = "from tests.support.servers import find\n"
SKIPS = {
    "in a test": MISSING + "def test_it(): find('no-such-server')",
    "in a fixture": MISSING + "import pytest\n"
    "@pytest.fixture\ndef server(): find('no-such-server')\ndef test_it(server): pass",
    "on import": "import pytest\npytest.importorskip('no_such_server')",
}


def suite(folder, *words, no_skips=""):
    shutil.copy(ROOT / "tests" / "conftest.py", folder)
    variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env = {**os.environ, **variables, "TRUEACT_TEST_NO_SKIPS": no_skips}
    return python("-m", "pytest", "-ra", *words, cwd=folder, env=env)


def test_workers_report_each_failure_and_their_own_death(tmp_path):
    (tmp_path / "test_a.py").write_text("def test_it(): pass\ndef test_bad(): print('why'); 1 / 0")
    (tmp_path / "test_b.py").write_text("import os\ndef test_a(): os._exit(0)\ntest_b = test_a")
    (tmp_path / "test_c.py").write_text("def test_it(): pass")
    done = suite(tmp_path, "--workers=2")
    assert done.returncode == 1
    for words in ("1 failed, 2 passed", "-\nwhy\n", "2 tests are lost: ['test_b.py::test_a'"):
        assert words in done.stdout


def test_a_skip_gives_its_reason_and_fails_the_suite_in_ci(tmp_path):
    for where, source in SKIPS.items():
        (tmp_path / f"test_{where.replace(' ', '_')}.py").write_text(source)
    (tmp_path / "test_passes.py").write_text("def test_it(): pass")
    words = "--workers=1", "--continue-on-collection-errors"
    lenient, strict = suite(tmp_path, *words), suite(tmp_path, *words, no_skips="1")
    assert lenient.returncode == 0
    assert "1 passed, 3 skipped" in lenient.stdout
    assert strict.returncode != 0
    assert "1 failed, 1 passed, 2 errors" in strict.stdout
    assert "TRUEACT_TEST_NO_SKIPS forbids" in strict.stdout
    for output in (lenient.stdout, strict.stdout):
        assert "no-such-server" in output.replace("_", "-")


def test_gitea_starts_from_a_folder_closed_to_other_users_and_is_gone_afterwards(
    tmp_path, monkeypatch
):
    closed = tmp_path / "closed"
    closed.mkdir(mode=0o700)
    program = Path(shutil.copy(servers.find("gitea"), closed))
    monkeypatch.setattr(servers, "find", lambda name: program)
    monkeypatch.setattr("tempfile.tempdir", str(closed))
    with servers.gitea() as gitea:
        headers = {"Authorization": f"token {gitea.token}"}
        user = httpx.get(f"{gitea.url}/api/v1/user", headers=headers, timeout=60, trust_env=False)
    assert user.json()["login"] == "dev"
    assert list(closed.iterdir()) == [program]
    assert not servers.answers(f"{gitea.url}/api/healthz")
    program.unlink()  # It is large, and pytest keeps old folders.


def test_a_server_that_will_not_start_shows_its_log():
    with (
        servers.workspace() as home,
        pytest.raises(AssertionError, match="port is taken"),
        home.serve("/bin/sh", "-c", "echo port is taken", ready=lambda: False),
    ):
        pass
