import pytest

import trueact
from tests.ledger.conftest import cluster, pgbouncer, postgres, url, valkey  # noqa: F401


@pytest.fixture
def store(url):  # noqa: F811
    """Run the test on every kind of ledger."""
    trueact.configure(ledger=url)
