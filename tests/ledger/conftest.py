import pytest
import redis

from tests.ledger.stores import sql
from tests.ledger.workers import Workers
from tests.support import servers
from trueact._ledger.urls import open_ledger


@pytest.fixture(scope="session")
def postgres():
    # The ledger must rely on none of these defaults.
    awkward = (
        "default_transaction_isolation=repeatable read",
        "synchronous_commit=off",
        "extra_float_digits=-5",
    )
    with servers.postgres(*awkward) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with servers.pgbouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def valkey():
    with servers.valkey() as server:
        yield server


@pytest.fixture(scope="session")
def cluster():
    with servers.valkey_cluster() as nodes:
        yield nodes


# A new store joins the conformance suite by giving the URL of an empty ledger here.
@pytest.fixture(params=["memory", "sqlite", "postgres", "pgbouncer", "valkey", "cluster"])
def url(request, tmp_path):
    return empty_ledger(request, tmp_path)


def empty_ledger(request, tmp_path):
    if request.param == "memory":
        return "memory://"
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/conformance.db"
    server = request.getfixturevalue(request.param)
    if request.param in ("postgres", "pgbouncer"):
        sql(server.url, "DROP SCHEMA IF EXISTS trueact CASCADE")
        return server.url
    nodes = server if request.param == "cluster" else [server]
    for node in nodes:
        with redis.from_url(node.url) as client:
            client.flushall()
    return nodes[0].url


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
