import contextlib
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import trueact
from tests.support.bank import Bank
from tests.support.command import printed
from tests.support.telemetry import run_script
from trueact import ConfigError, Retry, verified
from trueact.chaos import inject

pytest_plugins = ["tests.support.telemetry"]
pytestmark = pytest.mark.usefixtures("run")


@verified(kind="read", retry=Retry(attempts=1))
def fetch(item):
    return item


def fails(item):
    with contextlib.suppress(OSError):
        fetch(item)
        return False
    return True


def failures(spec, count=5, seed=1):
    with inject(spec, seed=seed):
        return [n for n in range(count) if fails(n)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("lost_reply", [0, 1, 2, 3, 4]),
        ("lost_reply:times=3", [0, 1, 2]),
        ("lost_reply:at=3", [2]),
        ("lost_request:at=1;connection:at=2;lost_reply:at=4", [0, 1, 3]),
        ("lost_request:times=1;lost_reply:times=1", [0, 1]),
        ("lost_reply:p=0", []),
        ("lost_reply:p=1", [0, 1, 2, 3, 4]),
        ("lost_reply:tool=fe*,times=1", [0]),
        ("lost_reply:tool=refund*", []),
        ("high:tool=refund*", []),
        ("off", []),
    ],
)
def test_options(spec, expected):
    assert failures(spec) == expected


def test_a_chance_is_not_spent_on_a_result_that_it_cannot_change():
    with inject("empty:times=1"):
        assert [fetch(None), fetch("a"), fetch("b")] == [None, "", "b"]


@pytest.mark.parametrize(
    ("preset", "rates"),
    [("low", (0.05, 0.05, 0.03)), ("medium", (0.2, 0.15, 0.1)), ("high", (0.35, 0.25, 0.15))],
)
def test_presets(preset, rates):
    expected = dict(zip(["lost_reply", "stale_read", "partial"], rates, strict=True))
    (said,) = (each["description"] for each in printed("chaos", "list") if each["name"] == preset)
    assert {name: float(p) for name, p in re.findall(r"(\w+):p=([\d.]+)", said)} == expected
    assert len(failures(preset, 1000)) / 1000 == pytest.approx(rates[0], abs=0.035)


class TestSeeds:
    SPEC = "lost_reply:p=0.3"

    def test_another_seed_gives_other_faults(self):
        assert failures(self.SPEC, 60, seed=7) != failures(self.SPEC, 60, seed=8)

    def test_order_and_threads_do_not_matter(self):
        def fates(items, threads):
            with inject(self.SPEC, seed=7), ThreadPoolExecutor(threads) as pool:
                return dict(pool.map(lambda n: (n, [fails(n) for _ in range(3)]), items))

        in_order = fates(range(100), 1)
        assert fates(random.Random(1).sample(range(100), 100), 8) == in_order
        assert [True, False, False] in in_order.values()  # A repeat gets a new draw.

    def test_another_process_agrees(self):
        script = """
            from trueact import Retry, verified

            fetch = verified(name="fetch", kind="read", retry=Retry(attempts=1))(lambda item: item)
            for n in range(60):
                try:
                    fetch(n)
                except OSError:
                    print(n)
        """
        out, err = run_script(script, TRUEACT_CHAOS=self.SPEC, TRUEACT_CHAOS_SEED=7)
        assert [*map(int, out.split())] == failures(self.SPEC, 60, seed=7)
        assert err.count("CHAOS IS ON") == 1

    def test_a_bad_seed(self, monkeypatch):
        monkeypatch.setenv("TRUEACT_CHAOS", "low")
        monkeypatch.setenv("TRUEACT_CHAOS_SEED", "seven")
        with pytest.raises(ConfigError, match="TRUEACT_CHAOS_SEED"):
            fetch(1)


class TestSwitches:
    def test_inject_overrides_the_variable_for_its_block(self, monkeypatch):
        monkeypatch.setenv("TRUEACT_CHAOS", "lost_reply")
        assert failures("off") == []
        assert fails(1)

    def test_inject_announces_itself_once(self, telemetry):
        failures("lost_reply", seed=4)
        (event,) = telemetry.events("trueact.chaos_on")
        assert (event["log_level"], event["spec"], event["seed"]) == ("warning", "lost_reply", 4)
        assert len(telemetry.events("trueact.chaos_fired")) == 5

    def test_locked_off(self, monkeypatch, telemetry):
        monkeypatch.setenv("TRUEACT_CHAOS", "lost_reply")
        trueact.configure(chaos=False)
        assert not fails(1)
        assert failures("lost_reply") == []
        assert not telemetry.events("trueact.chaos_on")

    @pytest.mark.parametrize("mode", ["enforce", "observe"])
    def test_a_misspelt_variable_stops_every_call(self, flavour, monkeypatch, mode):
        monkeypatch.setenv("TRUEACT_MODE", mode)
        monkeypatch.setenv("TRUEACT_CHAOS", "lost_replay")
        bank = Bank()
        for _ in range(2):
            with pytest.raises(ConfigError, match="Did you mean 'lost_reply'"):
                bank.tool(flavour)("a")
        assert bank.requests == []
