import contextlib
import gc
import os
import re
from collections import Counter
from random import Random

import pytest

import trueact
from tests.support.flavours import Flavour
from tests.support.workers import Workers
from trueact import uninstrument
from trueact._decorator import background
from trueact._decorator.configure import restored
from trueact._engine import context, registry

# A forked worker must not collect earlier tests' garbage: gRPC's waits for a thread that is gone.
os.register_at_fork(after_in_child=gc.freeze)
# The default of 700 has the collector walk the frameworks' modules again and again as they load.
gc.set_threshold(50_000)
# Or each Python that a test starts would search hundreds of packages for one.
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"

# These start first, so that no worker is left alone with one at the end.
SLOWEST = (
    "tests/integrations/test_conformance.py",
    "tests/integrations/test_identity.py",
    "tests/ledger/",
    "tests/examples/",
    "tests/backends/",
    "tests/test_packaging.py",
    "tests/simulation/",
    "tests/recovery/test_proof.py",
    "tests/campaign/",
    "tests/console/",
    "tests/hooks/",
    "tests/integrations/",
    "tests/wire/",
    "tests/core/",
)
_folders = Counter()


def pytest_addoption(parser):
    parser.addoption("--workers", type=int, help="Fork this many workers after collecting.")
    parser.addoption("--cases", default="all", help="Run only this many cases of each test.")


def pytest_configure(config):
    if config.option.workers:
        config.pluginmanager.register(Workers(config.option.workers))
    # Syncing each test's ledger to a disk takes longer than most tests do.
    with contextlib.suppress(OSError):
        memory = os.statvfs("/dev/shm")
        if memory.f_bavail * memory.f_frsize > 2e9 and not memory.f_flag & os.ST_NOEXEC:
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def pytest_collection_modifyitems(config, items):
    def place(item):
        return next((n for n, path in enumerate(SLOWEST) if item.nodeid.startswith(path)), last)

    last = len(SLOWEST)
    items.sort(key=place)
    if config.option.cases != "all":
        kept = _a_few_of_each(items, int(config.option.cases))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _a_few_of_each(items, most):
    """Always the same ones. Each test draws its own, so together they meet every framework."""
    tests = {}
    for item in items:
        tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
    drawn = (Random(name).sample(cases, min(most, len(cases))) for name, cases in tests.items())
    return {item for cases in drawn for item in cases}


@pytest.fixture(scope="module", autouse=True)
def _no_inherited_garbage():
    """Another file's finalizers must not run in this one's tests, or its objects slow them."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """pytest's own lists all the earlier tests' folders to number the next."""
    name = re.sub(r"\W", "_", request.node.name)[:30]
    _folders[name] += 1
    return tmp_path_factory.mktemp(f"{name}-{_folders[name]}", numbered=False)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Give each test its own SQLite ledger, which the processes that it starts inherit."""
    for name in list(os.environ):
        if name.startswith(("TRUEACT_", "OTEL_")) and not name.startswith("TRUEACT_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TRUEACT_LEDGER", f"sqlite:///{tmp_path}/ledger.db")
    # Many tests leave a call in doubt in order to settle it themselves.
    monkeypatch.setattr(background, "FIRST_PAUSE", 3600.0)
    before = {name: set(functions) for name, functions in registry._functions.items()}
    tools = set(registry.loaded_tools())
    with restored():
        yield
        uninstrument()
    # A traceback or a framework's cache can keep a test's tools alive, and their names taken.
    for name, functions in list(registry._functions.items()):
        functions &= before.get(name, set())
        if not functions:  # Or each later test would walk them all.
            del registry._functions[name]
    background._timetable.due.clear()
    for tool in registry.loaded_tools().keys() - tools:
        if "<locals>" in tool.function.__qualname__:
            del registry._tools[tool]
    context.open_runs.clear()  # Some tests abandon a run.


@pytest.fixture
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def instrumented():
    trueact.instrument()


@pytest.fixture(params=["sync", "async"])
def flavour(request):
    return Flavour(is_async=request.param == "async")


@pytest.fixture
def run():
    with trueact.run() as opened:
        yield opened


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    return _refuse_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _refuse_skip(report)


def _refuse_skip(report):
    """CI provides everything that a test can need, so a skip there means a broken set-up."""
    if report.skipped and os.environ.get("TRUEACT_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, which TRUEACT_TEST_NO_SKIPS forbids: {report.longrepr}"
    return report
