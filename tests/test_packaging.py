"""What a user gets from pip, away from the checkout. Dependencies come from pip's index."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.cli.output import assert_trueact_wins
from tests.proxy.host import command_of, started
from tests.proxy.shop import Shop

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.timeout(600)


def shell(*command, cwd):
    # In a git hook, the GIT_ variables would point git back at the checkout.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=kept, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, so that is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    shell(sys.executable, "-m", "build", "--installer=uv", "--outdir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def git_url(tmp_path):
    """A repository of what would be committed, so that work in progress is tested too."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("git is not installed, or this is not a git checkout")
    repository = tmp_path / "repository"
    files = shell("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in files.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        shell(*git, *command, cwd=repository)
    return f"git+{repository.as_uri()}"


def test_the_wheel_has_the_source_its_type_marker_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (licence,) = (name for name in names if name.endswith(".dist-info/licenses/LICENSE"))
        assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()
    source = {path.relative_to(ROOT / "sdk").as_posix() for path in (ROOT / "sdk").rglob("*.py")}
    assert {"trueact/py.typed", *source} <= names
    assert [name for name in names if not name.startswith("trueact")] == []


def test_a_git_url_installs_all_that_the_wheel_has(git_url, wheel, tmp_path):
    target = tmp_path / "installed"
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--target", target]
    shell(*install, git_url, cwd=tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if not (target / name).is_file()] == []


async def effects_behind_the_proxy(trueact, folder):
    (folder / "shop").mkdir()
    shop = Shop(folder / "shop")
    async with started(trueact, "proxy", "--", *command_of(shop), cwd=folder) as host:
        for _ in range(2):
            await host.call("pay", order="A1")
    return len(shop.effects)


def console_page(trueact, folder):
    words = [trueact, "demo", "--console", "--port", "0"]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as console:
        try:
            (url,) = next(
                filter(None, (re.findall(r"http://\S+", line) for line in console.stdout))
            )
            return httpx.get(url, follow_redirects=True, trust_env=False, timeout=120).text
        finally:
            console.send_signal(signal.SIGINT)


def test_the_demo_the_proxy_the_console_and_the_plugin_run(wheel, tmp_path):
    shell(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", programs / "python"]
    shell(*install, wheel, cwd=tmp_path)

    found = shell(programs / "python", "-c", "import trueact; print(trueact)", cwd=tmp_path)
    assert "site-packages" in found
    assert list(tmp_path.glob("venv/lib/*/site-packages/opentelemetry/exporter")) == []
    assert_trueact_wins(shell(programs / "trueact", "demo", cwd=tmp_path))
    assert asyncio.run(effects_behind_the_proxy(programs / "trueact", tmp_path)) == 1

    shell(*install, f"trueact[console] @ {wheel}", cwd=tmp_path)
    assert "refund" in console_page(programs / "trueact", tmp_path)

    # pytest treats every package of an installed plugin as its own.
    shell(*install, "pytest", cwd=tmp_path)
    (tmp_path / "test_it.py").write_text("def test_it(trueact_sandbox): trueact_sandbox.now()")
    pytest_run = [programs / "trueact", "run", "--", programs / "pytest", "-W", "error"]
    assert "1 passed" in shell(*pytest_run, "test_it.py", cwd=tmp_path)
