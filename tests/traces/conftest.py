import pytest
from typer.testing import CliRunner

from trueact.cli import app


@pytest.fixture
def spans(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUEACT_LEDGER", "memory://")
    monkeypatch.setenv("TRUEACT_SPANS", str(path := tmp_path / "spans.jsonl"))
    return path


@pytest.fixture
def command():
    return lambda *words: CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
