"""What a Redis command is, and what its reply says."""

import re
from collections.abc import Sequence
from typing import Any

from trueact._failures.fields import is_a
from trueact._wire.writes import Fate, Write, Writes

_READS = re.compile(
    r"""[HM]?GET | GET(?:RANGE|BIT|EX) | H(?:MGET|GETALL|GETEX|KEYS|VALS) | \w*(?:LEN|CARD|COUNT)
    | H?EXISTS | TYPE | KEYS | \w*SCAN | DUMP | DBSIZE | SUBSTR | LCS | BITPOS | \w+_RO | TOUCH
    | [LXZ](?:REV)?RANGE(?:BY\w+)? | LINDEX | LPOS | \w?RAND\w+ | SM?ISMEMBER | SMEMBERS
    | [SZ](?:DIFF|INTER|UNION) | ZM?SCORE | Z(?:REV)?RANK | XREAD | XINFO | XPENDING
    | GEO(?:DIST|HASH|POS|SEARCH) | V(?:SIM|DIM|EMB|INFO|LINKS|GETATTR|ISMEMBER|RANGE)
    | H?P?(?:TTL|EXPIRE(?:AT|TIME)?)                                    # Expiry is housekeeping.
    | \w+\._?(?:M?GET|SEARCH|AGGREGATE|HYBRID|INFO|LIST|TYPE|M?EXISTS|M?(?:REV)?RANGE|RO_QUERY
        |QUERYINDEX|\w*LEN|OBJKEYS|COUNT|CARD) | (?:CMS|TOPK)\.QUERY     # Modules
    | PING | ECHO | HELLO | AUTH | SELECT | QUIT | RESET | INFO | TIME | ROLE | LASTSAVE | WAIT\w*
    | CLIENT | CLUSTER | COMMAND | SENTINEL | SCRIPT | MEMORY | OBJECT | SLOWLOG | LATENCY | MONITOR
    | ASKING | READONLY | READWRITE | MULTI | EXEC | DISCARD | (?:UN)?WATCH | \w*SUBSCRIBE | PUBSUB
    """,
    re.VERBOSE,
)
_READ_SUBCOMMANDS = (b"GET", b"LIST", b"WHOAMI", b"GETUSER", b"USERS", b"STATS")
_IDEMPOTENT = frozenset(
    {
        *("SET", "MSET", "HSET", "HMSET", "HSETEX", "HDEL", "SADD", "SREM", "ZADD", "ZREM", "DEL"),
        *("UNLINK", "PERSIST", "SETBIT", "SETRANGE", "LSET", "PFADD", "GEOADD", "XACK", "XDEL"),
        *("JSON.SET", "JSON.MSET"),
    }
)
_EXPIRY = frozenset({b"EX", b"PX", b"EXAT", b"PXAT"})
# With these a second send adds again, or tells the tool that someone else was first.
_NOT_TWICE = {"SET": {b"NX"}, "ZADD": {b"INCR"}}
_MAY_FIND_NOTHING = re.compile(r"\w*POP\w*|B?LMOVE|SET|\w*SETNX|GETDEL|XREADGROUP")
_FOR_NOW = tuple(
    f"redis.{name}Error"
    for name in ("NoScript", "Ask", "TryAgain", "ClusterDown", "ReadOnly", "BusyLoading")
)


def write_of(writes: Writes, host: str, command: Sequence[bytes]) -> Write | None:
    """`None` for a read, a cache or a lock."""
    name, key = command[0].decode(errors="replace").upper(), b"".join(command[1:2])
    if _READS.fullmatch(name):
        return None
    if name in ("CONFIG", "ACL", "FUNCTION") and key.upper() in _READ_SUBCOMMANDS:
        return None
    if name in ("EVAL", "EVALSHA", "FCALL"):
        name, key = "EVAL", b"".join(command[3:4]) if command[2:3] != [b"0"] else b""
    options = {word.upper() for word in command[3 if name == "SET" else 2 : 8] if len(word) < 5}
    if name in ("SETEX", "PSETEX") or (name == "SET" and options & _EXPIRY):
        writes.notes[__name__, key] = None
        return None
    is_one_key = name == "EVAL" and command[2:3] == [b"1"]
    is_one_key |= name in ("DEL", "UNLINK") and len(command) == 2
    if is_one_key and (__name__, key) in writes.notes:  # It lets go of the lock that it took.
        return None
    if name == "SET" and b"GET" in options:
        name = "GETSET"  # Its empty reply means that it did set the key.
    if name in _IDEMPOTENT and options.isdisjoint(_NOT_TWICE.get(name, ())):
        # Only a SET replaces all that an earlier one did. The others must be the very same.
        detail = key if name == "SET" else hash(tuple(command))
        return Write(name, host, detail=detail, is_idempotent=True)
    return Write(name, host, detail=key)


def fate_of(write: Write, reply: Any) -> Fate:
    if is_a(reply, *_FOR_NOW):
        return Fate.UNSENT
    if isinstance(reply, Exception):
        write.may_be_expected = re.search("BUSYGROUP|BUSYKEY|no such key", str(reply)) is not None
        # A script that crashes keeps what it had done. One that answers with an error refuses.
        has_crashed = write.method == "EVAL" and re.search("@user_|running script", str(reply))
        return Fate.UNKNOWN if has_crashed else Fate.REJECTED
    is_empty = reply is None or (reply == 0 and write.method.endswith("NX"))
    if is_empty and _MAY_FIND_NOTHING.fullmatch(write.method):
        write.may_be_expected = True
        return Fate.REJECTED
    return Fate.LANDED
