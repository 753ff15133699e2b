"""Which server a session talks to, and with whose login. How a target is made is stored format.

A server's own name says nothing: one package, started twice, gives the same.

    mcp@https://shop.test/mcp   HTTP: its URL, and a digest of any query
    mcp@npx#DIGEST              stdio: its command, arguments, `cwd` and configured `env`
    mcp@object#RANDOM           in process, for as long as the server object lives
    mcp@unknown                 another transport: each session counts as another login
    mcp=ID                      its `trueact_id`, with no login

Secrets are no part of a target. A record keeps them as a salted, slow digest: the login. Calls of
format 1 are still found under the server's own name, by any server of that name.
"""

import asyncio
import contextlib
import functools
import gc
import hashlib
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from types import AsyncGeneratorType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit
from weakref import WeakKeyDictionary

from trueact._core.errors import ConfigError
from trueact._core.logs import log_once
from trueact._engine.registry import token_for
from trueact._engine.requests import Request
from trueact._failures import lineage
from trueact._values.digest import to_json
from trueact._values.free_text import path_for_display, telltale_secrets
from trueact._values.names import is_passing
from trueact._values.secrets import MASK, is_secret_name

_SECRET_NAME = re.compile(r"(?i)(^|[\W_])(key|auth|sig|signature|pat|pass|pwd|jwt)$|token|secret")
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.+=-]{20,}")
_URL = re.compile(r"(?i)[a-z][\w+.-]*://\S+")
_USUAL_HEADERS = re.compile(r"accept.*|connection|content-type|user-agent|mcp-.*|trace.*|baggage")
_PORTS = {"http": ":80", "https": ":443"}


class Server(NamedTuple):
    target: str  # Stored and shown. It stays the same when a secret is rotated.
    login: tuple[str, ...] = ()  # Its secrets.
    former_target: str | None = None

    @property
    def login_digest(self) -> str | None:
        return _stretched(self.target, to_json(self.login)) if self.login else None

    def on(self, request: Request, former_target: str | None) -> Request:
        login = self.login_digest
        return replace(request, target=self.target, former_target=former_target, login=login)


_transports: WeakKeyDictionary[object, tuple[Server, Any]] = WeakKeyDictionary()


def of_session(session: Any, is_protected: bool = True) -> Server:
    server, http = _known_transport_of(session)
    login = (*server.login, *_login_of(http))  # An application may set headers at any time.
    former = f"mcp:{getattr(getattr(session, 'server_info', None), 'name', '')}"
    if (given := given_id(session)) is not None:
        return given._replace(former_target=former)
    if is_protected and server.target.startswith(("mcp@object", "mcp@unknown")):
        advice = (
            "This server has no URL or command, so it cannot be recognised after a restart. Give"
            " its MCPServer or ClientSession a `trueact_id` attribute."
        )
        log_once("trueact.mcp_server_unknown", advice=advice)
    return Server(server.target, login, former)


def is_over_http(session: Any) -> bool:
    return _known_transport_of(session)[1] is not None


def configured_by(given: Any) -> Server:
    """For a framework's connection parameters, when it has no session yet."""
    if not hasattr(given, "url"):
        return started_by(getattr(given, "server_params", given))
    server, headers = at_url(str(given.url)), getattr(given, "headers", None) or {}
    return server._replace(login=(*server.login, *login_in(headers.items())))


def at_url(url: str) -> Server:
    secrets: list[str] = []
    scheme, host, path, query = _split(url, secrets)
    shown = f"{scheme}://{host}{path}"
    return Server(f"mcp@{shown}{_stretched(shown, to_json(query)) if query else ''}", (*secrets,))


def started_by(parameters: Any) -> Server:
    """For `StdioServerParameters`."""
    from mcp.client.stdio import get_default_environment  # Here, as the proxy needs no mcp.

    given = parameters.env or {}
    # A copy of this process's whole environment is not configuration, and changes with each host.
    inherited = os.environ if os.environ.keys() <= given.keys() else get_default_environment()
    changed = {name: value for name, value in given.items() if inherited.get(name) != value}
    return of_command(
        [parameters.command, *parameters.args], changed, getattr(parameters, "cwd", None)
    )


def of_command(command: Sequence[str], environment: Mapping[str, str], folder: object) -> Server:
    secrets: list[str] = []
    program, *given = command
    variables = {
        name: _without_secrets(name, value, secrets) for name, value in sorted(environment.items())
    }
    arguments = [
        _without_secrets(before if re.fullmatch(r"-[\w-]+", before) else "", each, secrets)
        for before, each in zip(["", *given], given, strict=False)
    ]
    shown, rest = PurePath(program).name, [program, arguments, variables, folder and str(folder)]
    return Server(f"mcp@{shown}{_stretched(shown, to_json(rest))}", (*secrets,))


def _known_transport_of(session: Any) -> tuple[Server, Any]:
    if session not in _transports:
        _transports[session] = _transport_of(session)
    return _transports[session]


def _transport_of(session: Any) -> tuple[Server, Any]:
    """The server, and the HTTP client if there is one."""
    holder = getattr(session, "_dispatcher", session)  # mcp 1 has no dispatcher.
    found = _opener_of(holder)
    if handler := getattr(getattr(holder, "_peer", None), "_on_request", None):
        with contextlib.suppress(TypeError):
            found = inspect.getclosurevars(handler).nonlocals
    server = found.get("actual_server", found.get("server"))
    if "url" in found:
        return at_url(str(found["url"])), found.get("client")
    if "mcp.StdioServerParameters" in lineage(type(server)):
        return started_by(server), None
    if server is not None:
        return _in_process(server), None
    # Another session may lead to the same server or to another, as another login may.
    return Server("mcp@unknown", (token_for(session),)), None


def _in_process(server: Any) -> Server:
    from mcp.types import CallToolRequest

    entry = getattr(server, "get_request_handler", lambda _: None)("tools/call")
    handler = getattr(entry, "handler", None)
    if closure := getattr(server, "request_handlers", {}).get(CallToolRequest):  # mcp 1.
        handler = inspect.getclosurevars(closure).nonlocals.get("func")
    owner = getattr(getattr(handler, "func", handler), "__self__", None)  # Its `MCPServer`.
    return given_id(owner) or given_id(server) or Server(f"mcp@object#{token_for(server)}")


def given_id(owner: object) -> Server | None:
    given = getattr(owner, "trueact_id", None)
    if given is not None and not (given and isinstance(given, str)):
        raise ConfigError("The trueact_id of an MCP server or session must be a string.")
    return None if given is None else Server(f"mcp={given}")


def _opener_of(holder: object) -> Mapping[str, Any]:
    """The variables of mcp's generator that made these streams, and waits for them to close.

    A session is given only streams, and `protect` comes too late to see them made.
    """
    streams = [getattr(holder, name, None) for name in ("_write_stream", "_read_stream")]
    ours = {id(getattr(each, "__wrapped__", each)) for each in streams if each is not None}
    for generator in _generators() if ours else ():
        frame = generator.ag_frame
        if frame is None or not frame.f_globals.get("__name__", "").startswith("mcp."):
            continue
        found: Mapping[str, Any] = frame.f_locals
        made = (found.get(name) for name in ("write_stream", "read_stream", "client_write"))
        if not ours.isdisjoint(map(id, made)) and found.keys() & {"url", "server", "actual_server"}:
            return found
    return {}


def _generators() -> Iterator[Any]:
    """asyncio's own list first, as the search of the whole heap is slow."""
    with contextlib.suppress(RuntimeError):
        yield from list(getattr(asyncio.get_running_loop(), "_asyncgens", ()))
    yield from (each for each in gc.get_objects() if type(each) is AsyncGeneratorType)


def _login_of(http: Any) -> Iterator[str]:
    yield from login_in(getattr(http, "headers", {}).items())
    auth = getattr(http, "auth", None)
    tokens = getattr(getattr(auth, "context", None), "current_tokens", None)  # From OAuth.
    held = [getattr(tokens, "access_token", None), *getattr(auth, "__dict__", {}).values()]
    yield from (each for each in held if isinstance(each, str))


def login_in(headers: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Any header of the application's own may name the account."""
    for name, value in sorted((name.lower(), value) for name, value in headers):
        if is_secret(name, "") or not (_USUAL_HEADERS.fullmatch(name) or is_passing(name)):
            yield f"{name}: {value}"


def _split(url: str, secrets: list[str]) -> tuple[str, str, str, list[tuple[str, object]]]:
    """Scheme, host, path and query. What is taken out of them is added to `secrets`."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    segments = parts.path.rstrip("/").split("/")
    hidden = [each for each in segments if path_for_display(each) != each]
    secrets += filter(None, [login, *hidden])
    path = "/".join(MASK if each in hidden else each for each in segments)
    pairs = sorted(parse_qsl(parts.query, keep_blank_values=True), key=lambda pair: pair[0])
    query = [(name, _without_secrets(name, value, secrets)) for name, value in pairs]
    return parts.scheme, host.lower().removesuffix(_PORTS.get(parts.scheme, "")), path, query


def _without_secrets(name: str, value: str, secrets: list[str]) -> object:
    if option := re.fullmatch(r"(?s)(-*[\w.-]+)=([^=].*)", value) if not is_secret(name) else None:
        return option[1], _without_secrets(option[1], option[2], secrets)
    if _URL.fullmatch(value):
        with contextlib.suppress(ValueError):
            return _split(value, secrets)
    if is_secret(name, value):
        secrets.append(value)
        return None
    for secret in telltale_secrets(value):
        secrets.append(secret)
        value = value.replace(secret, MASK)
    return value


def is_secret(name: str, value: str = "") -> bool:
    return is_secret_name(name) or bool(_SECRET_NAME.search(name) or _TOKEN.fullmatch(value))


@functools.lru_cache(maxsize=4096)
def _stretched(salt: str, text: str) -> str:
    """`text` may hold a weak password, even under no telling name, so guessing is made slow."""
    salted = to_json(["trueact mcp", salt]).encode()
    return "#" + hashlib.pbkdf2_hmac("sha256", text.encode(), salted, 100_000).hex()[:16]
