"""A ledger in Redis or Valkey. Each operation is one Lua script over the same three keys.

    calls   a hash: "format", and for each entry "head ID", "intent ID" and "progress ID"
    index   a set in byte order, whose items are a prefix and an id: one for an entry's state,
            one for each of its holds, and one for its conversation, with the time before the id
    expiry  finished records' ids, by the time at which they may be swept

A write checks other records' holds, so on a cluster the keys share one slot. None has a TTL.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import redis

from trueact._core.errors import LedgerError
from trueact._core.logs import log
from trueact._ledger import format_1
from trueact._ledger.interface import (
    Ledger,
    Renewed,
    Reply,
    listed,
    load,
    load_listed,
    unstored_progress,
)
from trueact._ledger.passwords import Passwords
from trueact._ledger.record import FORMAT, Record, Stored
from trueact._ledger.redis_server import Server
from trueact._ledger.survey import Survey, refuse_if_sealed
from trueact._values.digest import digest

_PAGE = 100  # The server does nothing else while a script runs.
_RENEWALS = 500  # In one script. All the scripts go in one round trip.
_KEYS = ("{trueact}:calls", "{trueact}:index", "{trueact}:expiry")
_CONVERSATION = "lane"  # Hashed into the index, so it is stored format.
_prefix = functools.lru_cache(maxsize=1024)(digest)  # Most recur from one write to the next.
_PREFIX_LENGTH = len(digest())

# Times and versions are microseconds. They travel as text: Lua prints only 14 digits of a number.
_COMMON = f"""
local calls, index, expiry = unpack(KEYS)
local format, migrating = unpack(redis.call('HMGET', calls, 'format', 'migrating'))
if format == '1' then
  format, migrating = '{FORMAT}', 'yes'
  redis.call('HSET', calls, 'format', format, 'migrating', migrating)
elseif format and format ~= '{FORMAT}' then
  return redis.error_reply('TRUEACT it has format ' .. format ..
    ', and this version of Trueact reads up to format {FORMAT}. Upgrade Trueact.')
end
local time = redis.call('TIME')
local now = string.format('%s%06d', time[1], time[2])

local function head_of(id)
  local text = redis.call('HGET', calls, 'head ' .. id)
  if not text and redis.call('HEXISTS', calls, 'intent ' .. id) == 0 then return end
  local is_json, head = pcall(cjson.decode, text)
  if is_json and type(head) == 'table' and type(head.entries) == 'table' and head.entries[1]
    and tostring(head.version):find('^%d+$') and tostring(head.at):find('^%d+$') then
    return head
  end
  return {{version = '1', at = '0'}}  -- Damaged, which is not the same as missing.
end
local function row(id)
  local head = head_of(id) or {{version = '0', at = '0'}}
  local parts = redis.call('HMGET', calls, 'intent ' .. id, 'progress ' .. id)
  return {{id, head.version, head.at, head.state or '', parts[1] or '', parts[2] or ''}}
end
local function reply(...) return {{format or '', now, ...}} end
"""
# A damaged head no longer says where its entry is listed, so the index is searched.
_UNLIST = f"""
local function unlist(id, head)
  redis.call('ZREM', expiry, id)
  if head.entries then return redis.call('ZREM', index, unpack(head.entries)) end
  local cursor, pattern = '0', '*' .. id:gsub('%p', '\\\\%0')
  repeat
    local page = redis.call('ZSCAN', index, cursor, 'MATCH', pattern, 'COUNT', 1000)
    for at = 1, #page[2], 2 do
      local rest = page[2][at]:sub({_PREFIX_LENGTH} + 1)
      if rest == id or #rest == #now + #id then redis.call('ZREM', index, page[2][at]) end
    end
    cursor = page[1]
  until cursor == '0'
end
"""
_IS_MIGRATING = "TRUEACT is migrating"
_UNLESS_MIGRATING = f"if migrating then return redis.error_reply('{_IS_MIGRATING}') end\n"
# A cursor means nothing after a restart or a failover, so only a pass on one server is whole.
_SERVER = "'server ' .. (redis.call('INFO', 'server'):match('run_id:(%w+)') or '')"
_UNCONVERTED = f"""
return reply({_SERVER}, redis.call('HSCAN', calls, ARGV[1], 'MATCH', 'data *', 'COUNT', ARGV[2]))
"""
_CONVERT = f"""
for at = 2, #ARGV, 5 do
  local id, state, listed_under, intent, progress = unpack(ARGV, at, at + 4)
  local head = redis.call('HEXISTS', calls, 'data ' .. id) == 1 and head_of(id)
  if head and head.entries then
    local old_entry = head.entries[1]
    if state ~= '' then head.state, head.entries[1] = state, listed_under .. id end
    redis.call('HSET', calls, 'head ' .. id, cjson.encode(head),
      'intent ' .. id, intent, 'progress ' .. id, progress)
    redis.call('HDEL', calls, 'data ' .. id)
    redis.call('ZREM', index, old_entry)
    redis.call('ZADD', index, 0, head.entries[1])
  end
end
if ARGV[1] == {_SERVER} then redis.call('HDEL', calls, 'migrating') end
return reply()
"""
_READ = "return reply(row(ARGV[1]))"
_WRITE = f"""{_UNLIST}
local id, expected, token, state, durable, lifetime, conversation, prefixes, unless_held =
  unpack(cjson.decode(ARGV[1]))
local old = head_of(id)
if old and old.token == token then  -- The client lost our reply and has sent the write again.
  redis.call('HSET', calls, 'format', format)  -- WAITAOF waits only for this client's writes.
  now = old.at
  return reply(old.version)
end
if (old and old.version or '0') ~= expected then return reply('', 0, row(id)) end
for place, prefix in ipairs(unless_held) do
  local from, to = '[' .. prefix, '(' .. prefix .. '\\255'
  for _, entry in ipairs(redis.call('ZRANGEBYLEX', index, from, to, 'LIMIT', 0, 2)) do
    if entry ~= prefix .. id then return reply('', place, row(entry:sub(#prefix + 1))) end
  end
end
-- Asked at each claim, as the setting can change and so can the node that has the keys.
local policy = durable and (redis.call('INFO', 'memory'):match('maxmemory_policy:(%a+)') or '')
if policy and policy ~= 'noeviction' and policy ~= 'volatile' then  -- Only keys with a TTL.
  return redis.error_reply('TRUEACT the server may evict any key, and a forgotten call would' ..
    ' run again. Set maxmemory-policy to noeviction, or to a volatile policy.')
end

local version = string.format('%.0f', math.max(expected + 1, tonumber(now)))
local entries, scored = {{}}, {{}}
if conversation ~= '' then table.insert(prefixes, conversation .. now) end
for place, prefix in ipairs(prefixes) do
  entries[place] = prefix .. id
  scored[2 * place - 1], scored[2 * place] = '0', entries[place]
end
local head = {{version = version, at = now, token = token, state = state, entries = entries}}
-- This goes first: a full server refuses a script only if it has not yet changed anything.
redis.call('HSET', calls, 'format', '{FORMAT}', 'head ' .. id, cjson.encode(head),
  'progress ' .. id, ARGV[2], unpack(ARGV[3] and {{'intent ' .. id, ARGV[3]}} or {{}}))
format = format or 'new'
if old then unlist(id, old) end
redis.call('ZADD', index, unpack(scored))
if lifetime ~= '' then redis.call('ZADD', expiry, now + lifetime * 1e6, id) end
return reply(version)
"""
_RENEW = f"""
local answers = {{}}
for place, wanted in ipairs(cjson.decode(ARGV[1])) do
  local id, expected, progress = unpack(wanted)
  local head = head_of(id)
  if head and head.entries and head.version == expected then
    local last, was = head.entries[#head.entries], head.at .. id
    head.version, head.at = string.format('%.0f', math.max(expected + 1, tonumber(now))), now
    if last:sub({_PREFIX_LENGTH} + 1) == was then  -- Its place in its conversation.
      head.entries[#head.entries] = last:sub(1, {_PREFIX_LENGTH}) .. now .. id
    end
    redis.call('HSET', calls, 'head ' .. id, cjson.encode(head),
      unpack(progress ~= cjson.null and {{'progress ' .. id, progress}} or {{}}))
    if last ~= head.entries[#head.entries] then
      redis.call('ZREM', index, last)
      redis.call('ZADD', index, 0, head.entries[#head.entries])
    end
    answers[place] = head.version
  else
    answers[place] = row(id)
  end
end
return reply(answers)
"""
_LAST_UNDER = """
local prefix, rows = ARGV[1], {}
local from, to = '(' .. prefix .. '\\255', '[' .. prefix
for place, entry in ipairs(redis.call('ZREVRANGEBYLEX', index, from, to, 'LIMIT', 0, ARGV[2])) do
  rows[place] = row(entry:sub(#prefix + (ARGV[3] and #now or 0) + 1))
end
return reply(rows)
"""
_SCAN = f"""
local prefix, rows = ARGV[1], {{}}
local from, to = '(' .. prefix .. ARGV[2], '(' .. prefix .. '\\255'
local page = redis.call('ZRANGEBYLEX', index, from, to, 'LIMIT', 0, {_PAGE})
for _, entry in ipairs(page) do
  local id = entry:sub(#prefix + 1)
  if ARGV[3] == '' or (redis.call('HGET', calls, 'intent ' .. id) or ''):find(ARGV[3], 1, true) then
    table.insert(rows, row(id))
  end
end
return reply(rows, #page == {_PAGE} and page[#page]:sub(#prefix + 1) or '')
"""
# Each state's part of the index is in order of id, so a search needs no index of its own.
_IDS_FROM = """
local ids = {}
for _, state in ipairs(cjson.decode(ARGV[1])) do
  local from, to = '[' .. state .. ARGV[2], '(' .. state .. ARGV[2] .. '\\255'
  for _, entry in ipairs(redis.call('ZRANGEBYLEX', index, from, to, 'LIMIT', 0, ARGV[3] - #ids)) do
    table.insert(ids, entry:sub(#state + 1))
  end
end
return reply(ids)
"""
_EXPIRED = """
return reply(redis.call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', ARGV[2], ARGV[1]))
"""
_DELETE = f"""{_UNLIST}
local id, head = ARGV[1], head_of(ARGV[1])
if not head or head.version ~= ARGV[2] then return reply(0) end
redis.call('HDEL', calls, 'head ' .. id, 'intent ' .. id, 'progress ' .. id)
unlist(id, head)
return reply(1)
"""


class RedisLedger(Ledger):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._passwords, self._server = Passwords(url), Server(url, _KEYS[0])
        self._has_existed = False

    def exists(self) -> bool:
        self._run("return reply()")
        return self._has_existed

    def survey(self) -> Survey:
        try:  # Not by a script, each of which begins a migration.
            ((found, migrating),) = self._server.ask([("HMGET", _KEYS[0], "format", "migrating")])
            format = int(found) - bool(migrating) if found else None
            return Survey(self._server.risks(), format, self.entries)
        except (redis.RedisError, OSError, ValueError) as error:
            reason = self._passwords.hide(str(error))
        raise LedgerError(f"Cannot use the Redis ledger: {reason}")

    def read(self, entry_id: str) -> Reply:
        now, found = self._run(_READ, entry_id)
        return Reply(now, 0, None if _is_missing(found) else _load(found))

    def write(
        self, entry: Stored, durable: bool, unless_held: Sequence[str] = (), whole: bool = True
    ) -> Reply:
        holds, conversation, lifetime = entry.listing()
        details = (  # As one argument, since the client is slow to pack each.
            *(entry.id, str(entry.version), os.urandom(8).hex(), entry.state, durable),
            "" if lifetime is None else lifetime,
            "" if conversation is None else _prefix(_CONVERSATION, conversation),
            [_prefix("state", entry.namespace, entry.state), *_holds(holds)],
            _holds(unless_held),
        )
        parts = (entry.progress(), entry.intent()) if whole else (entry.progress(),)
        now, version, *refusal = self._run(_WRITE, json.dumps(details), *parts, durable=durable)
        if version:
            return Reply(now, int(version))
        place, found = refusal
        blocked_by = unless_held[place - 1] if place else None
        return Reply(now, 0, None if _is_missing(found) and not place else _load(found), blocked_by)

    def renew(self, records: Sequence[Record]) -> Renewed:
        wanted = [(each.id, str(each.version), unstored_progress(each)) for each in records]
        pages = (wanted[at : at + _RENEWALS] for at in range(0, len(wanted), _RENEWALS))
        replies = self._run_each(_RENEW, [[json.dumps(page, ensure_ascii=False)] for page in pages])
        return replies[-1][0], [_answer(each) for _, answers in replies for each in answers]

    def recent(self, conversation_hash: str, limit: int) -> Reply:
        prefix = _prefix(_CONVERSATION, conversation_hash)
        now, rows = self._run(_LAST_UNDER, prefix, limit, "after a time")
        return listed(now, map(_load_listed, rows))

    def holders(self, hold: str, limit: int) -> Reply:
        now, rows = self._run(_LAST_UNDER, *_holds([hold]), limit)
        return listed(now, map(_load, rows))

    def entries(
        self, namespace: str, states: Collection[str], containing: str = ""
    ) -> Iterator[Stored]:
        for state in states:
            after, listing = "", _prefix("state", namespace, state)
            while True:
                _, rows, after = self._run(_SCAN, listing, after, containing)
                yield from map(_load_listed, rows)
                if not after:
                    break

    def ids_from(
        self, prefix: str, namespace: str, states: Collection[str], limit: int
    ) -> list[str]:
        listings = [_prefix("state", namespace, state) for state in states]
        _, ids = self._run(_IDS_FROM, json.dumps(listings), prefix, limit)
        return list(ids)

    def expired(self, limit: int, skip: int = 0) -> list[str]:
        _, ids = self._run(_EXPIRED, limit, skip)
        return list(ids)

    def delete(self, entry: Stored) -> bool:
        _, deleted = self._run(_DELETE, entry.id, entry.version)
        return bool(deleted)

    def disconnect(self) -> None:
        self._server.close()

    def _run(self, script: str, *arguments: str | float, durable: bool = False) -> list[Any]:
        """The server's time, and then what the script replied."""
        return self._run_each(script, [arguments], durable)[0]

    def _run_each(
        self, script: str, runs: Sequence[Sequence[str | float]], durable: bool = False
    ) -> list[list[Any]]:
        refuse_if_sealed()
        has_existed = self._has_existed
        # Not EVALSHA, which takes a second trip whenever a server has forgotten the script.
        commands = [("EVAL", _source(script), len(_KEYS), *_KEYS, *each) for each in runs]
        try:
            replies = self._server.ask(commands, durable)
        except (redis.RedisError, OSError, UnicodeError) as error:
            reason = self._passwords.hide(str(error))
        else:
            found_format = replies[0][0]
            if has_existed and found_format != str(FORMAT):
                log("error", "trueact.ledger_replaced", store="Redis")
                self._has_existed = False
            self._has_existed |= bool(found_format)
            return [[int(now) / 1e6, *rest] for _, now, *rest in replies]
        if reason.startswith(_IS_MIGRATING):
            self._migrate()
            return self._run_each(script, runs, durable)
        raise LedgerError(f"Cannot use the Redis ledger: {reason.removeprefix('TRUEACT ')}")

    def _migrate(self) -> None:
        cursor, servers = None, set()
        while cursor != "0":
            _, server, (cursor, found) = self._run(_UNCONVERTED, cursor or "0", format_1.BATCH)
            servers.add(server)
            ids = (name.removeprefix("data ") for name in found[::2])
            arguments: list[str] = []
            for row in format_1.convert(zip(ids, found[1::2], strict=True)):
                listed_under = _prefix("state", row.namespace, row.state)
                arguments += row.id, row.state or "", listed_under, row.intent, row.progress
            is_whole = cursor == "0" and len(servers) == 1
            self._run(_CONVERT, server if is_whole else "", *arguments)


@functools.cache
def _source(script: str) -> bytes:
    """Without comments or indents, as the server hashes all of it each time."""
    guard = "" if script in (_UNCONVERTED, _CONVERT) else _UNLESS_MIGRATING
    return re.sub(r"(?m)^ +| *-- .*", "", _COMMON + guard + script).encode()


def _holds(names: Sequence[str]) -> list[str]:
    return [_prefix("hold", name) for name in names]


def _is_missing(row: list[str]) -> bool:
    """In an index's answer, this is damage."""
    return row[1] == "0"


def _answer(answer: str | list[str]) -> int | Stored | None:
    if isinstance(answer, str):
        return int(answer)
    return None if _is_missing(answer) else _load_listed(answer)


def _load(row: list[str], loader: Callable[..., Stored] = load) -> Stored:
    entry_id, version, at, *rest = row
    return loader(entry_id, int(version), int(at) / 1e6, *rest)


_load_listed = functools.partial(_load, loader=load_listed)
