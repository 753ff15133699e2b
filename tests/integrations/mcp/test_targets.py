"""Which server a call is for."""

import contextlib
import hashlib
import os
import sqlite3
from pathlib import Path

import pytest

import trueact
import trueact_mcp
from tests.integrations.covering import covering
from tests.integrations.mcp.test_client import text
from tests.integrations.mcp.test_server import connect, local
from tests.support.wording import REPEAT
from trueact import Policy

pytestmark = pytest.mark.anyio

POLICIES = {"charge": Policy()}
WEAK = "hunter2"


@pytest.fixture
def quick_digests(monkeypatch):
    """Each new address would take 100,000 rounds. The stored format's test pins those."""
    from trueact_mcp import _targets

    stretch = hashlib.pbkdf2_hmac
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *given: stretch(*given[:3], 1))
    monkeypatch.setattr(_targets, "_stretched", _targets._stretched.__wrapped__)


@pytest.fixture
def ledger(tmp_path):
    path = tmp_path / "client.db"
    trueact.configure(ledger=f"sqlite:///{path}")
    return path


def command(shop, **env):
    from mcp import StdioServerParameters

    program, *rest = shop.stall()
    return StdioServerParameters(command=program, args=rest, env=env)


@contextlib.asynccontextmanager
async def bare(transport):
    from mcp import ClientSession

    async with transport as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield session


@contextlib.asynccontextmanager
async def unknown(server):
    """A transport of the application's own."""
    import anyio
    from mcp.shared.memory import create_client_server_memory_streams

    inner = server._lowlevel_server
    async with (
        create_client_server_memory_streams() as (ours, theirs),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(inner.run, *theirs, inner.create_initialization_options())
        yield ours
        tasks.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def with_header(url, **headers):
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    async with (
        httpx2.AsyncClient(headers=headers) as http,
        bare(streamable_http_client(url, http_client=http)) as session,
    ):
        yield session


async def charge(connection, order, tool="charge", policies=POLICIES):
    async with connection as client:
        if policies:
            trueact_mcp.protect(client, policies=policies)
        return await client.call_tool(tool, {"order": order})


def connector(way, shop):
    """Gives a new connection to the server of a stage. All of them call themselves "shop"."""
    from mcp import Client
    from mcp.client._memory import InMemoryTransport
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client

    servers = {stage: local(shop) for stage in ("staging", "production")}
    return {
        "object": lambda stage: Client(servers[stage]),
        "object, legacy": lambda stage: Client(servers[stage], mode="legacy"),
        "object, bare": lambda stage: bare(InMemoryTransport(servers[stage])),
        "url": lambda stage: Client(f"{shop.url}?stage={stage}"),
        "url, bare": lambda stage: bare(streamable_http_client(f"{shop.url}?stage={stage}")),
        "sse": lambda stage: Client(sse_client(f"{shop.url[:-3]}sse?stage={stage}")),
        "command": lambda stage: Client(command(shop, STAGE=stage)),
        "command, bare": lambda stage: bare(stdio_client(command(shop, STAGE=stage))),
    }[way]


@covering(
    way=[
        "object",
        "object, legacy",
        "object, bare",
        "url",
        "url, bare",
        "sse",
        "command",
        "command, bare",
    ],
    form=["instrument", "protect"],
)
@pytest.mark.usefixtures("quick_digests")
async def test_two_servers_of_one_name_are_two_and_each_is_known_again(http, way, form):
    if form == "instrument":
        trueact.instrument(policies=POLICIES)
    to, order, native = connector(way, http), http.order(), POLICIES if form == "protect" else None
    with trueact.run():
        results = [
            await charge(to(stage), order, policies=native)
            for stage in ("staging", "production", "production")
        ]
    assert list(map(text, results)) == ["receipt-1", "receipt-2", f"receipt-2\n{REPEAT}"]
    assert len(http.charges(order)) == 2


async def test_a_transport_is_found_on_a_loop_that_lists_no_generators(http, monkeypatch):
    from trueact_mcp import _targets

    async with http.client() as client:
        with monkeypatch.context() as patch:
            patch.setattr(_targets.asyncio, "get_running_loop", object)
            assert _targets.of_session(client.session).target == f"mcp@{http.url}"


async def test_a_server_that_renames_itself_is_the_same(stdio):
    server = local(stdio)
    with trueact.run():
        await charge(connect(server), "fault")
        server._lowlevel_server.name = "shop 2"
        assert "may or may not" in text(await charge(connect(server), "fault"))
    assert len(stdio.charges("fault")) == 1


def logins(way, shop):
    from mcp import Client
    from mcp.client.oauth import BearerAuth

    return {
        "query": lambda secret: Client(f"{shop.url}?api_key={secret}"),
        "login": lambda secret: Client(shop.url.replace("//", f"//ann:{secret}@")),
        "header": lambda secret: with_header(shop.url, authorization=f"Bearer {secret}"),
        "auth": lambda secret: Client(shop.url, auth=BearerAuth(secret)),
        "variable": lambda secret: Client(command(shop, SHOP_TOKEN=secret)),
        "unknown": lambda secret: bare(unknown(local(shop))),
    }[way]


WAYS = ["query", "login", "header", "auth", "variable", "unknown"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.usefixtures("quick_digests")
async def test_another_login_is_another_caller_and_is_not_stored(http, way, ledger):
    to, order = logins(way, http), http.order()
    with trueact.run():
        results = [await charge(to(secret), order) for secret in (WEAK, "swordfish")]
    assert list(map(text, results)) == ["receipt-1", "receipt-2"]
    stored = b"".join(each.read_bytes() for each in ledger.parent.glob("client.db*"))
    assert b"mcp@" in stored
    assert WEAK.encode() not in stored


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.usefixtures("quick_digests")
async def test_a_rotated_token_does_not_resend_a_call_in_doubt(http, way):
    to, order = logins(way, http), http.order("fault")
    for secret in ("monday", "tuesday"):
        with trueact.run():
            result = await charge(to(secret), order)
    assert "may or may not" in text(result)
    assert len(http.charges(order)) == 1


@pytest.mark.parametrize("owner", ["server", "session"])
async def test_a_trueact_id_names_a_server_across_restarts(stdio, owner):
    for name in ("staging", "production", "staging"):
        server = local(stdio)
        if owner == "server":
            server.trueact_id = name
        async with connect(server) if owner == "server" else bare(unknown(server)) as client:
            if owner == "session":
                client.trueact_id = name
            trueact_mcp.protect(client, policies={"charge": Policy(key="order")})
            await client.call_tool("charge", {"order": "a"})
    assert len(stdio.charges("a")) == 2


def named(address):
    from mcp import StdioServerParameters

    from trueact_mcp._targets import at_url, started_by

    if isinstance(address, str):
        return at_url(address)
    return started_by(StdioServerParameters(command="/usr/bin/npx", **address))


@pytest.mark.parametrize(
    "address",
    [
        lambda secret: f"https://ann:{secret}@shop.test/mcp",
        lambda secret: f"https://{secret}@shop.test/mcp",
        lambda secret: f"https://shop.test/mcp?stage=1&key={secret}",
        lambda secret: f"https://shop.test/mcp?config={secret * 4}",
        lambda secret: f"https://shop.test/s/{secret * 4}/mcp",
        lambda secret: {"args": ["shop", "--api-key", secret]},
        lambda secret: {"args": ["shop", f"--token={secret}"]},
        lambda secret: {"args": ["--header", f"Authorization: Bearer {secret}"]},
        lambda secret: {"args": [f"postgres://ann:{secret}@db.test/shop"]},
        lambda secret: {"env": {"GITHUB_PAT": secret}},
        lambda secret: {"env": {"DATABASE_URL": f"postgres://ann:{secret}@db.test/shop"}},
    ],
)
@pytest.mark.usefixtures("quick_digests")
def test_a_secret_is_no_part_of_the_target(address):
    one, other = named(address(WEAK)), named(address("hunter3"))
    assert one.target == other.target
    assert one.login_digest != other.login_digest
    assert WEAK not in one.target + one.login_digest


@pytest.mark.parametrize(
    "address",
    [
        lambda stage: f"https://{stage}.shop.test/mcp",
        lambda stage: f"https://shop.test/{stage}/mcp",
        lambda stage: f"https://shop.test/mcp?key=1&stage={stage}",
        lambda stage: {"args": ["--token", "1", stage]},
        lambda stage: {"args": [f"--stage={stage}"]},
        lambda stage: {"cwd": f"/srv/{stage}"},
        lambda stage: {"env": {"DATABASE_URL": f"postgres://ann:pw@db.test/{stage}"}},
        lambda stage: {"env": {**os.environ, "STAGE": stage}},
    ],
)
@pytest.mark.usefixtures("quick_digests")
def test_the_rest_of_an_address_is(address):
    assert named(address("staging")).target != named(address("production")).target


def test_a_copy_of_the_whole_environment_is_not(monkeypatch):
    before = named({"env": dict(os.environ)})
    monkeypatch.setenv("HOSTNAME", "another-pod")
    assert named({"env": dict(os.environ)}) == before


def test_targets_are_stored_format():
    assert named("HTTPS://Shop.test:443/mcp/").target == "mcp@https://shop.test/mcp"
    assert (
        named("https://shop.test/mcp?b=2&a=1").target
        == "mcp@https://shop.test/mcp#f9192270493e3421"
    )
    assert named({"args": ["shop"], "env": {"STAGE": "1"}}).target == "mcp@npx#7d29ed15d1cf38aa"


class TestAfterAnUpgrade:
    """The ledger holds calls to a server that called itself "shop", each with a run of its own."""

    @pytest.fixture(autouse=True)
    def stored(self, ledger):
        with contextlib.closing(sqlite3.connect(ledger)) as database:
            database.executescript((Path(__file__).parent / "format_1.sql").read_text())
        trueact.configure(namespace="shop")

    @staticmethod
    def server(shop):
        server = local(shop)
        server.add_tool(server._tool_manager.get_tool("charge").fn, name="once")
        return server

    @staticmethod
    async def call(server, tool, order, run=None, conversation=None):
        policies = {"charge": Policy(), "once": Policy(key="order")}
        with trueact.run(run, conversation=conversation, tenant="acme"):
            return text(await charge(connect(server), order, tool, policies))

    async def test_a_run_entered_again_is_replayed(self, stdio):
        where = "charge-done", "chat-charge-done"
        assert "old receipt" in await self.call(self.server(stdio), "charge", "done", *where)
        assert not stdio.charges("done")

    @pytest.mark.parametrize("run", ["charge-doubt", "next-message"])
    async def test_a_doubt_is_held(self, stdio, run):
        said = await self.call(self.server(stdio), "charge", "doubt", run, "chat-charge-doubt")
        assert "may or may not" in said
        assert not stdio.charges("doubt")

    async def test_a_business_key_holds(self, stdio):
        assert "old receipt" in await self.call(self.server(stdio), "once", "done")
        assert not stdio.charges("done")

    @pytest.mark.parametrize("order", ["new", "failed"])
    async def test_two_servers_of_that_name_share_no_new_call(self, stdio, order):
        for server in (self.server(stdio), self.server(stdio)):
            await self.call(server, "once", order)
        assert len(stdio.charges(order)) == 2
