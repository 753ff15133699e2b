"""Whether a value that a tool returned says that it failed, or only asks for something.

The engine, live specs, recovery rules, audits and mining all ask here, so they agree.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trueact._failures.fields import lineage
from trueact._values.codec import fields_of

# Only the opening words count, since a result may quote an error or be about one.
_OPENING = re.compile(
    r"""[\s"'\[<]{0,20}(?:
        (?:(?:tool|mcp|api|http|fatal|an)[ _](?:use_|call[ ]|execution[ ])?)?error
            (?:\ ?[:!(>\]]|\.?$|[ ]-?\d|[ ]-[ ]
              |[ ](?:(?!handling)\w+ing|occurred|has|while|when|during|in|on|from|code)\b)
      | [\w.]{0,80}(?:error|exception)[:(]
      | traceback[ ]\(most | failed(?::|[ ]to[ ])
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_FLAGS = ("error", "errors", "exception", "isError", "is_error")
_TELLING = re.compile(r'"(?:errors?|exception|isError|is_error|ok|success|status(?:_code)?)"')
# How clients, in other languages too, word a failure that may have come after the write.
_LOST_REPLY = re.compile(
    r"""timed\ out | \btimeout\b | timeout(error|exception) | (read|write)timeout
      | (?<!refund\ )(?<!return\ )(?<!cancellation\ )deadline.?exceeded | lost\ connection
      | connection\ ?(was\ )?(reset|lost|closed|aborted.|dropped|cut)
      | may\ or\ may\ not\ have  # Trueact's own words, as another service passes them on.
      | gone\ away | broken\ pipe | socket\ h[au]ng\ up | other\ side\ closed | fetch\ failed
      | (server\ |remote)(disconnected|protocol) | \bE(CONNRESET|TIMEDOUT|PIPE)\b
      | ":\ (unexpected\ )?EOF | \b(internal|fatal)_error\b
      | \bno\ (response|reply|answer)(\W*$|[.,;]|\ (from|within|after|in\ |(was\ )?received))
      | (internal|5\d\d)\ server\ error | bad\ gateway | gateway\ time | service\ unavailable
      | \b(status(.?code|\ of)?|http(/[\d.]+)?)\W+5\d\d\b
      | (\berror.?code\W+|"code"\W+|error\ |error\W+(?=\d+\W*$))5(?!35|5[0-4])\d\d\b  # Not SMTP's.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# All that Python's MCP servers say of a tool that crashed, be it on a timeout after its write.
_CRASHED = re.compile(r"(Error (executing|calling) tool [^\s:]+:?\s*)+")
_WRAPPER_DEPTH = 6


def is_error(result: object) -> bool:
    if isinstance(result, str):
        if not result.lstrip().startswith("{"):
            return _OPENING.match(result) is not None
        return _TELLING.search(result) is not None and _has_error_field(_parsed(result))
    if result is None or isinstance(result, int | float | bytes):
        return False
    if (fields := _fields(result)) and _has_error_field(fields):
        return True
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], str):
        return is_error(result[0])  # LangChain's content and artifact.
    return _is_flagged(result, _WRAPPER_DEPTH)


def tells_of_a_lost_reply(error: object) -> bool:
    """Whether an error that came back as a value was, by its words, no clear refusal."""
    try:
        fields = _fields(error) or {}
        said = fields.get("error") or getattr(error, "content", error)
    except Exception:  # A streamed response raises if its body has not been read.
        return False
    statuses = (fields.get(name) for name in ("status", "status_code"))
    if any(type(each) is int and 500 <= each < 600 for each in statuses):
        return True
    if is_mcp_error(error):  # Or AutoGen's copy of one.
        parts = said if isinstance(said, list) else getattr(error, "result", None) or ()
        texts = (getattr(part, "text", getattr(part, "content", None)) for part in parts)
        is_judged = "trueact/effect" in (getattr(error, "meta", None) or ())  # By its server.
        if words := "\n".join(text for text in texts if isinstance(text, str)):
            return not is_judged and leaves_mcp_doubt(words)
    return isinstance(said, str) and _LOST_REPLY.search(said, 0, 1000) is not None


def leaves_mcp_doubt(words: str) -> bool:
    """Whether an MCP tool that failed in these words may have written first."""
    # As a plain tool's last words these are a refusal, but no watcher sees behind a server.
    is_lost = _LOST_REPLY.search(words, 0, 1000) or "connection aborted" in words[:1000].lower()
    return bool(is_lost or _CRASHED.fullmatch(words))


def is_mcp_error(result: object) -> bool:
    """mcp 2 spells the flag `is_error`, and some of its users warn if mcp 1's name is read."""
    return getattr(result, "is_error" if hasattr(result, "is_error") else "isError", None) is True


def is_placeholder(result: object, injected: Sequence[Any]) -> bool:
    """Whether the tool only asked for something: MCP input, or an ADK confirmation or login."""
    if "mcp_types.InputRequiredResult" in lineage(type(result)):
        return True
    return bool(injected) and any(
        "google.ReadonlyContext" in lineage(type(context))
        and getattr(context, "function_call_id", None)
        in getattr(getattr(context, "actions", None), requests, ())
        for context in injected
        for requests in ("requested_tool_confirmations", "requested_auth_configs")
    )


def _fields(value: object) -> Mapping[Any, Any] | None:
    """Of a model or a dataclass, only words and flags count: an SDK may nest an empty `error`."""
    if isinstance(value, Mapping):
        return value
    try:
        fields = fields_of(value) or {}
    except Exception:  # As an ORM's row does once its session is closed.
        return None
    return {
        name: each if isinstance(each, str | bool | list) else None for name, each in fields.items()
    }


def _has_error_field(fields: Mapping[Any, Any]) -> bool:
    if any(map(fields.get, _FLAGS)) or fields.get("ok") is False or fields.get("success") is False:
        return True
    status = fields.get("status", fields.get("status_code"))
    if not isinstance(status, str):
        return isinstance(status, int) and 400 <= status < 600
    # With an id, "failed" is the state of something that the tool made or found.
    is_about_a_thing = any(str(name).lower().endswith("id") for name in fields)
    return status.lower() == "error" or (status.lower().startswith("fail") and not is_about_a_thing)


def _is_flagged(value: Any, depth: int) -> bool:
    """By a framework's own error flag, inside any of its own wrappers."""
    names = lineage(type(value))
    if "langchain_core.ToolMessage" in names:
        return value.status == "error" or is_error(value.content)
    if "crewai.ToolFailure" in names:
        return True
    if "langgraph.Command" in names:
        return _is_flagged(value.update, depth - 1)
    if "pydantic_ai.ToolReturn" in names:
        return is_error(value.return_value)
    if isinstance(value, Mapping):
        if depth < _WRAPPER_DEPTH and value.get("role") == "tool":
            return value.get("status") == "error"
        value = list(value.values()) if depth < _WRAPPER_DEPTH else []
    if isinstance(value, list | tuple):
        # The last is this call's own. Those before it may be a history that is handed on.
        parts = value[-1:] if value and _is_message(value[-1]) else value[:10]
        return depth > 0 and any(_is_flagged(each, depth - 1) for each in parts if _may_wrap(each))
    return is_mcp_error(value)


def _is_message(value: object) -> bool:
    return "langchain_core.BaseMessage" in lineage(type(value))


def _may_wrap(value: object) -> bool:
    return not isinstance(value, str | int | float | bytes | None)


def _parsed(text: str) -> Mapping[Any, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
