"""What a tool does, as far as its name says."""

import re
from functools import lru_cache
from typing import Literal

Deed = Literal["read", "make", "send", "set", "remove"]

_VERBS: dict[Deed, str] = {
    "read": "get list search find fetch read lookup look query describe show view check count"
    " retrieve calculate compute think validate verify preview estimate is has can grep browse",
    "make": "create add book reserve insert register schedule place append upload buy purchase"
    " subscribe invite grant deploy provision",
    "send": "send pay charge transfer refuel publish submit notify reply forward deposit withdraw"
    " push",
    "set": "update modify set edit change put patch write save replace rename move assign upsert"
    " enable resume activate reopen restore unlock approve upgrade downgrade reschedule exchange"
    " apply mark merge turn",
    "remove": "cancel delete remove refund return revoke void undo revert rollback reset clear drop"
    " close archive disable suspend deactivate lock reject unsubscribe unassign terminate destroy",
}
_DEEDS = {verb: deed for deed, verbs in _VERBS.items() for verb in verbs.split()}
# Verbs only where they lead a name: `open_issue`, but not `store_open_hours`.
_LEADING: dict[str, Deed] = {"open": "make", "make": "make", "post": "send", "issue": "send"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These end a name that only looks: `refund_status`, `charge_list`.
_LOOKED_AT = {"status", "details", "info", "history", "policy", "options", "get", "list"}
_PLAIN_VERBS = {"create", "add", "send", "delete", "remove", "update", "set", "modify", "edit"}
_HOLDS_MONEY = {"account", "bank", "wallet", "savings", "checking", "card", "iban"}
_ONLY_OPENED = {"file", "url", "page", "browser", "tab", "link", "app", "request", "call"}


@lru_cache(maxsize=4096)
def name_words(name: str) -> tuple[str, ...]:
    """Of a name in snake, camel or kebab case."""
    return tuple(word.lower() for word in _WORD.findall(name))


@lru_cache(maxsize=4096)
def deed(tool: str) -> Deed | None:
    """`None` where the name does not say, as with `bash`. A server's prefix is ignored."""
    words = name_words(re.split(r"__|[./:]", tool)[-1])
    if words[:2] == ("transfer", "to") and _HOLDS_MONEY.isdisjoint(words):
        return "read"  # A hand-off to another agent changes no record.
    verbs = [_DEEDS[word] for word in words if word in _DEEDS]
    if not verbs:
        return _LEADING.get(words[0]) if words and words[-1] not in _ONLY_OPENED else None
    if verbs[0] == "read":
        if {"or", "and"} & {*words}:  # As in `get_or_create_user` and `fetch_and_store`.
            return verbs[-1] if len(verbs) > 1 or words[1] not in ("or", "and") else None
        return None if words[:2] in (("check", "in"), ("check", "out")) else "read"
    is_noun = words[-1] in _LOOKED_AT and _PLAIN_VERBS.isdisjoint(words)
    return "read" if is_noun else verbs[0]


def is_write(tool: str) -> bool:
    return deed(tool) not in ("read", None)
