import pytest

from tests.ledger.workers import Workers
from trueact.ledger._urls import open_ledger

# A new store joins the conformance suite by adding the URL of an empty ledger here.
URLS = {"memory": "memory://", "sqlite": "sqlite:///{tmp_path}/conformance.db"}


@pytest.fixture(params=URLS)
def url(request, tmp_path):
    return URLS[request.param].format(tmp_path=tmp_path)


@pytest.fixture
def ledger(url):
    opened = open_ledger(url)
    yield opened
    opened.close()


@pytest.fixture
def workers(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEACT_TEST_SHOP", str(tmp_path))
    started = Workers()
    yield started
    started.end()
