import pytest

from trueact._runtime import clock


@pytest.fixture
def virtual_time(trueact_sandbox, monkeypatch):
    """No real waiting. The bank reads the same clock, so its lags and times keep their meaning."""
    trueact_sandbox.now()  # This tells the sandbox that the service follows its clock.
    monkeypatch.setattr("tests.support.bank.time", clock.current)
