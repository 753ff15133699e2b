import contextlib
import os
import socket

import pytest

from tests.clients.peers import Peer


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "PG")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("TRUEACT_LEDGER", "memory://")
    monkeypatch.setattr("stripe.enable_telemetry", False)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as peers:
        yield lambda *script, kind=Peer, **options: peers.enter_context(kind(*script, **options))


@pytest.fixture
def no_dns(monkeypatch):
    def getaddrinfo(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
