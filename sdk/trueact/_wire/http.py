"""What an HTTP request is, and what its answer says, whichever client sent it."""

import contextlib
import functools
import json
import re
import socket
import threading
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from trueact._failures import kinds
from trueact._failures.fields import pause_in
from trueact._wire.writes import Fate, Write, Writes, unwatched

Headers = Mapping[str, str]  # Looked up by names in lower case.

_SAFE = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "CONNECT", "PROPFIND", "REPORT", "QUERY"})
_KEY_HEADERS = (
    "idempotency-key",
    "x-idempotency-key",
    "paypal-request-id",
    "i-twilio-idempotency-token",
)
# All that are looked at. Decoding the others would be much of the cost of watching.
HEADERS = (
    *_KEY_HEADERS,
    *("mcp-protocol-version", "anthropic-version", "x-amz-target", "x-http-method-override"),
)
_KEY_SIGNS = ("Token", "dempotency", "Deduplication")
_KEY_FIELD = re.compile(
    r"\b(?:Client(?:Request)?Token|clientToken|MessageDeduplicationId|[iI]dempotency_?(?:[kK]ey|Token))"
    r'(?:=|": ?")([^&"]+)'
)
# A write taken for a read goes unprotected, so each of these must be rare as a write's address.
_READ_PATH = re.compile(
    r"""(?:/(?:
        _?search | _msearch | _count | _mget | freeBusy | search\.(?:all|files|messages)
      | (?:databases|data_sources|collections)/[^/]+/(?:points/)?query     # Notion, vector stores
      | login | (?:api|auth|v\d+)/authenticate | introspect | app/installations/\d+/access_tokens
      | (?:o?auth2?|connect|openid-connect)/(?:v[\d.]+/)?(?:access_?)?token
      | chat/completions | audio/(?:speech|transcriptions|translations) | images/generations
      | messages/count_tokens | responses/input_tokens | model/.+/(?:invoke|converse)[\w-]*
      | api/\d+/envelope | api/public/ingestion | runs/multipart       # Sentry, Langfuse, LangSmith
      | (?:admin|apps|auth|bookmarks|bots|chat|conversations|dnd|emoji|files|pins|reactions
          |reminders|slackLists|team|usergroups|users)(?:\.[a-zA-Z]+)*              # Slack
          \.(?:list|info|history|replies|members|test|get|getPermalink|getPresence|lookupByEmail
            |getUploadURLExternal)
    ) | :(?:(?:get(?!Or)|batchGet|search)(?:[A-Z]\w*)? | list(?:[A-Z]\w*s)? | runQuery | runReport
      | query | lookup | predict | (?:streamR|r)awPredict | countTokens | generateAccessToken
      | (?:streamG|g)enerateContent | (?:batchE|e)mbedContents?                     # Google
    ))/?$""",
    re.VERBOSE,
)
# These are common as other things too, so the body or the query must carry the mark beside them.
_MODEL_PATH = (
    r"/(?:v\d\w*|api|openai|deployments/[^/]+)"
    r"/(?:completions|responses|embeddings|moderations|rerank|chat|generate|embed)"
)
_MARKED_READS = [
    (re.compile(f"{path}/?$"), re.compile(mark))
    for path, mark in (
        (_MODEL_PATH, rb'"model": ?"'),
        (r"/(?:access_?)?token", rb'grant_type["=]'),
        (r"/query", rb'"top(?:K|_k)":'),
        (r"/v1/(?:traces|metrics|logs)", rb'^\n|"resource(?:Spans|Metrics|Logs)"'),  # OTLP
    )
]
_READ_OPERATION = re.compile(
    r"""(?!\w*(?:Or|And)[A-Z])(?:
        (?:(?:Batch|Transact|Admin)?Get|Describe|Search|Query|Lookup|AssumeRole|Decrypt|Encrypt
          |GenerateDataKey)(?![a-z])
        # `ListItems` reads, but `ListItem` may put one up for sale.
      | (?:(?:Admin)?List|Scan|Read|Count|Watch)
          (?:$|(?=[A-Z])\w*(?:[^s]s|Children|History)(?![a-z]))
    )""",
    re.VERBOSE,
)
_RPC_PATH = re.compile(r"/(?:operation|[\w.]+\.[A-Z]\w*)/(\w+)$")  # AWS's CBOR, Connect, Twirp.
_ACTION = re.compile(r"(?:^|&)Action=(\w+)(?=&(?:.*&)?Version=\d)")
_MUTATION = re.compile(r"\bmutation\b")
_GRAPHQL = re.compile(r'(?:\s|#.*\n)*(?:(?:query|fragment)\b[^{]*)?\{\s*[^"\s}]')
_GRAPHQL_FIELDS = {"query", "variables", "operationName", "extensions"}
_SLACK = re.compile(
    r"(?:/api)?/[a-z][a-zA-Z]*(?:\.\w+)*\.(?!(?:json|xml|php|aspx?|jsp|cgi|do|html?)$)\w+"
)
_NO_KEY = re.compile(r"(?i)\b(?:missing|required)")  # It asks for a key, so it has seen none.
_EXPECTED = (404, 409, 410, 412)
_LANDED = Fate.LANDED  # An enum is slow to ask.
_START = 4096  # As much of a request's body as is searched.
_LONGEST_QUERY = 200_000
LONGEST_REFUSAL = 65_536


def is_read_operation(name: str) -> bool:
    """By the naming that AWS, gRPC and their like share."""
    return _READ_OPERATION.match(name) is not None


def write_of(
    writes: Writes, method: str, host: str, url: str, headers: Headers, body: object
) -> Write | None:
    """`None` for a read. `body` counts only as text or bytes: a stream is never touched.

    It is quicker if `headers` is left empty when it has none of `HEADERS`.
    """
    content = body if type(body) is bytes else _as_bytes(body)
    start, path = content[:_START].decode("latin-1"), url.partition("?")[0]
    write: Write | None
    if (  # Most writes show no sign of anything that `_write_of` looks for.
        method == "POST"
        and len(content) <= _START
        and not (headers or '"jsonrpc"' in start or '"query"' in start or "Action=" in start)
        and not ("Token" in start or "dempotency" in start or "Deduplication" in start)
        and _is_plain(host, path)
    ):
        write = Write(method, host, path)
    elif method in _SAFE or not (write := _write_of(writes, method, host, url, headers, content)):
        writes.note_read((method, host, url))
        return None
    if content is body or (isinstance(body, str | bytearray) and len(body) <= _LONGEST_QUERY):
        write.content = hash((host, method, url, content))
    return write


@functools.lru_cache(256)
def _is_plain(host: str, path: str) -> bool:
    is_special = _mark_of_a_read(path) or _may_refuse_in_body(path)
    return "@" not in host and path.startswith("/") and not is_special


def _write_of(
    writes: Writes, method: str, host: str, url: str, headers: Headers, content: bytes
) -> Write | None:
    path, _, query = url.partition("?")
    if not path.startswith("/") and "://" in path:  # As sent to a proxy.
        host, slash, rest = path.partition("://")[2].partition("/")
        host, path = host.removesuffix(":80"), slash + rest
    if method == "PUT" and path == "/latest/api/token":  # How AWS's machines sign in.
        return None
    start = content[:_START].decode("latin-1")
    if "mcp-protocol-version" in headers or ('"jsonrpc"' in start and '"protocolVersion"' in start):
        # MCP answers 200 whatever happened, and its errors are read elsewhere.
        writes.has_other_effects |= '"tools/call"' in start
        return None
    action = _ACTION.search(start) if "Action=" in start else None
    operation = action[1] if action else headers.get("x-amz-target", "").rpartition(".")[2]
    if method == "POST" and (
        _is_read(path, query, operation, headers, content)
        or ('"query"' in start and _is_graphql_query(content))
    ):
        return None
    key = next(filter(None, map(headers.get, _KEY_HEADERS)), None) if headers else None
    key = key or _key_in(start)
    if key is None and len(content) > _START:
        key = _key_in(content[-_START:].decode("latin-1"))
    is_idempotent = method in ("PUT", "DELETE")
    # A retry may sign its query anew, so only a query that names what is overwritten counts.
    detail = query if is_idempotent else None
    path = f"{path}#{operation}" if operation else path
    write = Write(method, host.rpartition("@")[2], path, detail, key, is_idempotent)
    write.may_refuse_in_body = _may_refuse_in_body(path)
    return write


def _is_read(path: str, query: str, operation: str, headers: Headers, content: bytes) -> bool:
    if operation:
        return is_read_operation(operation)
    mark = _mark_of_a_read(path)
    if mark is not None and (mark.search(content) or mark.search(query.encode(errors="replace"))):
        return True
    is_a_model = path.endswith("/v1/messages") and "anthropic-version" in headers
    return is_a_model or headers.get("x-http-method-override") == "GET"


@functools.lru_cache(256)
def _mark_of_a_read(path: str) -> re.Pattern[bytes] | None:
    """What a POST to `path` must hold to be a read, if it can be one."""
    rpc = _RPC_PATH.search(path)
    if _READ_PATH.search(path) or (rpc and is_read_operation(rpc[1])):
        return re.compile(b"")
    return next((mark for pattern, mark in _MARKED_READS if pattern.search(path)), None)


def _key_in(text: str) -> str | None:
    # The pattern is slow, and most bodies have no key.
    field = _KEY_FIELD.search(text) if any(map(text.__contains__, _KEY_SIGNS)) else None
    return field[1] if field else None


def simply_landed(writes: Writes, write: Write, status: int) -> bool:
    """Note the answer if its status says all, as nearly always. Otherwise it is for `answered`."""
    if status < 300 and writes.sabotage is None and not write.may_refuse_in_body:
        write.fate = _LANDED
        return True
    return False


def answered(
    writes: Writes, write: Write, status: int, headers: Headers, body: Callable[[], bytes] | None
) -> bool:
    """Note the answer, and say whether chaos wants it lost.

    `body` is given if it `needs_body`, and may be asked now or later.
    """
    if status >= 400:
        write.retry_after = pause_in(headers)
        write.may_be_expected = status in _EXPECTED
        write.finds_it_done = write.method == "DELETE" and status in (404, 410)
    write.is_redirected = status in (307, 308)
    if body is not None:
        write.look_again = functools.partial(_read_body, status, headers, body)
    return writes.end(write, _fate(write, status, headers))


def read_ended(writes: Writes, url: str, status: int | None) -> None:
    """For any request that was no write. `None` means that it got no answer."""
    if status is None or status >= 400 or writes.failing_reads:
        has_failed = status is None or (status >= 400 and status not in _EXPECTED)
        writes.end_read(url.partition("?")[0], has_failed)


def cut_short(writes: Writes, write: Write) -> None:
    """The reply broke off after its status. The caller sees a lost reply, and may well retry."""
    if not write.did_nothing:
        write.look_again = None
        writes.end(write, Fate.UNKNOWN)


def needs_body(write: Write, status: int) -> bool:
    return 400 <= status < 500 or (status == 200 and write.may_refuse_in_body)


def answer_on(sock: socket.socket, write: Write) -> None:
    """Give the answer that stands in for the service's, if there is one."""

    def send(own: socket.socket, rest: bytes) -> None:
        with own, contextlib.suppress(OSError):  # Its reader may go away.
            own.sendall(rest)

    answer = _canned(write) if write.answer else b""
    if len(answer) <= _START:
        sock.sendall(answer)
    else:  # It may not fit in the socket, and its reader is this thread.
        with unwatched():
            threading.Thread(target=send, args=(sock.dup(), answer), daemon=True).start()


def _canned(write: Write) -> bytes:
    assert write.answer is not None
    status, headers = write.answer
    lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
    head = f"HTTP/1.1 {status} Trueact\r\n{''.join(lines)}Content-Type: application/json\r\n"
    head += f"Content-Length: {len(write.answer_body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + write.answer_body


def unzipped(start: bytes) -> bytes:
    """The start of a body as it came, made readable."""
    try:
        return zlib.decompressobj(47).decompress(start, LONGEST_REFUSAL)
    except zlib.error:
        return start


def _fate(write: Write, status: int, headers: Headers) -> Fate:
    if status in (307, 308) or status in kinds.TRY_LATER:
        return Fate.UNSENT
    if status == 301 and _has_moved(write, headers.get("location", "")):
        return Fate.REJECTED
    if status < 400:
        return Fate.LANDED
    # Under a key, 409 means that the first request is still being worked on.
    if status >= 500 or status in kinds.MAY_HAVE_RUN or (status == 409 and write.key):
        return Fate.UNKNOWN
    return Fate.UNSENT if kinds.asks_to_slow_down(status, headers) else Fate.REJECTED


def _has_moved(write: Write, location: str) -> bool:
    """To HTTPS, another host or a final slash. Clients follow that with a GET, which succeeds."""
    address = location.partition("?")[0]
    path = "/" + "".join(address.split("/", 3)[3:]) if "://" in address else address
    return address != write.path and path.rstrip("/") == write.path.rstrip("/")


@functools.lru_cache(256)
def _may_refuse_in_body(path: str) -> bool:
    return path.endswith(("graphql", "graphql/", "graphql.json")) or bool(_SLACK.fullmatch(path))


def _read_body(status: int, headers: Headers, body: Callable[[], bytes], write: Write) -> None:
    content = body()
    if status != 200:
        text = f"{headers.get('x-amzn-errortype', '')} {content[:_START].decode(errors='replace')}"
        if status == 409 and not write.key:  # Then this name means only that the thing exists.
            text = text.replace("ConflictException", "")
        write.may_be_expected |= "ConditionalCheckFailed" in text  # DynamoDB's 412.
        if kinds.shows_a_used_key(text) and (write.key or not _NO_KEY.search(text)):
            write.fate = Fate.UNKNOWN
        elif write.fate is Fate.REJECTED and kinds.says_throttled(text):
            write.fate = Fate.UNSENT
        return
    fields = _json(content)
    if fields.get("ok") is False and isinstance(code := fields.get("error"), str):
        is_unsure, is_for_now = kinds.slack_may_have_run(code), code == "ratelimited"
        write.fate = Fate.UNKNOWN if is_unsure else Fate.UNSENT if is_for_now else Fate.REJECTED
        write.may_be_expected = code.startswith("already_") or code.endswith("_taken")
    elif fields.get("errors") and "data" not in fields:  # GraphQL refused before it ran anything.
        write.fate = Fate.REJECTED


def _is_graphql_query(content: bytes) -> bool:
    if len(content) > _LONGEST_QUERY:
        return False
    fields = _json(content)
    if not (isinstance(query := fields.get("query"), str) and fields.keys() <= _GRAPHQL_FIELDS):
        return False
    return bool(_GRAPHQL.match(query)) and not _MUTATION.search(query)


def _json(content: bytes) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _as_bytes(body: object) -> bytes:
    if isinstance(body, str):
        return body[: _LONGEST_QUERY + 1].encode(errors="replace")
    if isinstance(body, bytearray):
        return bytes(body[: _LONGEST_QUERY + 1])
    return body if isinstance(body, bytes) else b""
