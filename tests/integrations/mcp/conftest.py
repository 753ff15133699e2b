import subprocess
import sys
import uuid

import pytest

from tests.integrations.mcp.books import Books
from tests.support.flavours import eventually
from tests.support.servers import free_ports, listens
from tests.support.telemetry import ROOT


class Shop(Books):
    """The server in another process, with a ledger of its own."""

    def __init__(self, folder, port=None):
        super().__init__(folder)
        self.url = port and f"http://127.0.0.1:{port}/mcp"
        self.command = [sys.executable, "-m", "tests.integrations.mcp.shop", str(folder)]
        self.variables = {
            "PYTHONPATH": str(ROOT),
            "TRUEACT_LEDGER": f"sqlite:///{folder}/server.db",
            "TRUEACT_SPANS": str(folder / "spans.jsonl"),
        }

    def client(self, **options):
        from mcp import Client, StdioServerParameters

        if self.url:
            return Client(self.url, **{"keep_open_on_network_error": True, **options})
        program, *args = self.command
        parameters = StdioServerParameters(command=program, args=args, env=self.variables)
        return Client(parameters, **options)

    @staticmethod
    def order(fault="plain"):
        return f"{fault}-{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def http(tmp_path_factory):
    (port,) = free_ports(1)
    shop = Shop(tmp_path_factory.mktemp("shop"), port)
    with subprocess.Popen([*shop.command, str(port)], env=shop.variables) as process:
        try:
            eventually(lambda: process.poll() is not None or listens(port), 120)
            assert process.poll() is None
            yield shop
        finally:
            process.kill()


@pytest.fixture
def stdio(tmp_path):
    return Shop(tmp_path)


@pytest.fixture
def stall(tmp_path):
    """On stdio too, with `charge` alone and no Trueact, but far quicker to start."""
    shop = Shop(tmp_path)
    shop.command = shop.stall()
    return shop


@pytest.fixture(params=["stall", "http"])
def shop(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def anyio_backend():
    return "asyncio"
