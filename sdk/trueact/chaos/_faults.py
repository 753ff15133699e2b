"""The catalogue: every fault and preset, as data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    description: str
    duration: str | None = None  # The name of its one option in seconds.
    status: int | None = None  # For a fault that answers with an HTTP error instead of running.


_KINDS = (
    Kind("lost_request", "The tool does not run, and the call times out."),
    Kind("lost_reply", "The tool runs, and the call times out."),
    Kind("late_commit", "The call times out, and the tool runs `lag` seconds later.", "lag"),
    Kind("stale_read", "The postcondition misses the effect for `lag` seconds.", "lag"),
    Kind("no_op", "The tool does not run, and the call returns as if it had."),
    Kind("partial", "The connection drops between two steps of a tool."),
    Kind("slow", "The tool runs after `delay` seconds.", "delay"),
    Kind("twin", "An identical call starts while this one runs."),
    Kind("crash", "The process is killed just after the tool runs."),
    Kind("rate_limit", "429, with a Retry-After of `retry_after` seconds.", "retry_after", 429),
    Kind("timeout", "504; the tool does not run.", status=504),
    Kind("auth_permission", "403; the tool does not run.", status=403),
    Kind("not_found", "404; the tool does not run.", status=404),
    Kind("invalid_input", "422; the tool does not run.", status=422),
    Kind("server_unavailable", "503; the tool does not run.", status=503),
    Kind("execution_failure", "500; the tool does not run.", status=500),
    Kind("connection", "The connection is reset; the tool does not run."),
    Kind("empty", "The result is emptied."),
    Kind("truncate", "Each text and list in the result is cut to its first 30%."),
    Kind("corrupt", "A fifth of each text in the result is overwritten, and numbers change."),
    Kind("schema", "The result is replaced by something of another shape."),
)
KINDS = {kind.name: kind for kind in _KINDS}

# The rates of timeouts, delayed visibility and partial success in "Verified Tool Calls".
PRESETS = {
    "low": "lost_reply:p=0.05;stale_read:p=0.05;partial:p=0.03",
    "medium": "lost_reply:p=0.20;stale_read:p=0.15;partial:p=0.10",
    "high": "lost_reply:p=0.35;stale_read:p=0.25;partial:p=0.15",
}
