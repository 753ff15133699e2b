import pytest

import trueact
from tests.ledger.conftest import empty_ledger, postgres, valkey  # noqa: F401


# The ledger's conformance suite shows that a pooler or a cluster changes nothing.
@pytest.fixture(params=["memory", "sqlite", "postgres", "valkey"])
def url(request, tmp_path):
    return empty_ledger(request, tmp_path)


@pytest.fixture
def store(url):
    """Run the test on every kind of ledger."""
    trueact.configure(ledger=url)
