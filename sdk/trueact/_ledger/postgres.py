"""A ledger in the schema `trueact` of a PostgreSQL database."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from trueact._core.errors import LedgerError
from trueact._core.logs import log, log_once
from trueact._ledger import format_1, pool
from trueact._ledger.interface import (
    Ledger,
    Renewed,
    Reply,
    listed,
    load,
    load_listed,
    unstored_progress,
)
from trueact._ledger.passwords import Passwords, is_unambiguous, malformed
from trueact._ledger.postgres_wire import Connection, Row, Statement, has_said_goodbye, transact
from trueact._ledger.record import FORMAT, Record, Stored
from trueact._ledger.survey import Risk, Survey, refuse_if_sealed

MINIMUM = 12
_CONNECTIONS = 8
_PAGE = 100
_SEED = 0x54525545  # Keeps these advisory locks apart from an application's own.

# A write locks its id and its holds, and shares the lock of each hold that it only checks. So two
# identical calls take turns, and calls that only look for the same pause do not. Locks go in order.
_WRITE = f"""
CREATE FUNCTION trueact.write(
    call_id text, expected bigint, new_namespace text, new_state text, new_conversation text,
    retention float8, new_intent text, new_progress text, held json, unless_held json,
    OUT at numeric, OUT stored bigint, OUT blocked_by text, OUT obstacle trueact.calls
) LANGUAGE plpgsql
SET enable_seqscan = off  -- Plans made while the tables were small are kept.
AS $write$
DECLARE
    wanted record;
BEGIN
    FOR wanted IN
        SELECT hashtextextended(name, {_SEED}) AS key, bool_or(alone) AS alone FROM (
            SELECT call_id, true
            UNION ALL SELECT json_array_elements_text(held), true
            UNION ALL SELECT json_array_elements_text(unless_held), false
        ) AS names (name, alone) GROUP BY key ORDER BY key
    LOOP
        IF wanted.alone THEN PERFORM pg_advisory_xact_lock(wanted.key);
        ELSE PERFORM pg_advisory_xact_lock_shared(wanted.key);
        END IF;
    END LOOP;
    at := extract(epoch FROM clock_timestamp());

    IF coalesce((SELECT version FROM trueact.calls WHERE id = call_id), 0) <> expected THEN
        SELECT * INTO obstacle FROM trueact.calls WHERE id = call_id;
        RETURN;
    END IF;
    FOR blocked_by IN SELECT json_array_elements_text(unless_held) LOOP
        SELECT * INTO obstacle FROM trueact.calls WHERE id = (
            SELECT id FROM trueact.holds WHERE name = blocked_by AND id <> call_id LIMIT 1
        );
        IF FOUND THEN RETURN; END IF;
    END LOOP;

    stored := greatest(expected + 1, at * 1000000);
    IF expected = 0 THEN
        INSERT INTO trueact.calls VALUES (
            call_id, stored, at, at + retention, new_namespace, new_state, new_conversation,
            new_intent, new_progress
        );
    ELSE
        UPDATE trueact.calls SET
            version = stored, updated_at = at, expires_at = at + retention,
            namespace = new_namespace, state = new_state, conversation = new_conversation,
            intent = coalesce(new_intent, intent), progress = new_progress
        WHERE id = call_id AND version = expected;
        IF NOT FOUND THEN  -- A renewal, which takes none of these locks, came between.
            stored := NULL;
            blocked_by := NULL;
            SELECT * INTO obstacle FROM trueact.calls WHERE id = call_id;
            RETURN;
        END IF;
        DELETE FROM trueact.holds WHERE id = call_id;
    END IF;
    INSERT INTO trueact.holds SELECT DISTINCT json_array_elements_text(held), call_id;
END $write$
"""
_EXISTS = "EXISTS (SELECT FROM pg_tables WHERE schemaname = 'trueact' AND tablename = 'format')"
_CREATE = f"""
DO $create$ BEGIN
IF {_EXISTS} THEN RETURN; END IF;
-- Even with IF NOT EXISTS, this would need a right that a schema's owner may lack.
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'trueact') THEN
    CREATE SCHEMA trueact;
END IF;
CREATE TABLE trueact.format AS SELECT {FORMAT} AS version, false AS migrating;
ALTER TABLE trueact.format REPLICA IDENTITY FULL;
CREATE TABLE trueact.calls (
    id text COLLATE "C" PRIMARY KEY,
    version bigint NOT NULL,
    updated_at numeric NOT NULL,
    expires_at float8,
    namespace text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    conversation text COLLATE "C",
    intent text NOT NULL,
    progress text
);
CREATE INDEX calls_by_state ON trueact.calls (namespace, state, id);
CREATE INDEX calls_by_conversation ON trueact.calls (conversation, updated_at)
    WHERE conversation IS NOT NULL;
CREATE INDEX calls_by_expiry ON trueact.calls (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE trueact.holds (
    name text COLLATE "C",
    id text COLLATE "C" REFERENCES trueact.calls ON DELETE CASCADE,
    PRIMARY KEY (name, id)
);
CREATE INDEX holds_by_id ON trueact.holds (id);
{_WRITE};
END $create$
"""
# The tables are changed in place, so that they keep their grants. An older worker that is
# connected fails once, connects again and is told of the format.
_LEAVE_FORMAT_1 = f"""
DO $leave$ BEGIN
IF (SELECT max(version) FROM trueact.format) <> 1 THEN RETURN; END IF;
ALTER TABLE trueact.calls ADD progress text;
ALTER TABLE trueact.calls RENAME data TO intent;
ALTER TABLE trueact.calls RENAME lane TO conversation;
ALTER INDEX trueact.calls_by_lane RENAME TO calls_by_conversation;
ALTER TABLE trueact.format ADD migrating boolean;
ALTER TABLE trueact.format REPLICA IDENTITY FULL;  -- Or a published table may not be updated.
UPDATE trueact.format SET version = {FORMAT}, migrating = true;
DROP FUNCTION trueact.write;
{_WRITE};
EXCEPTION WHEN insufficient_privilege THEN
    RAISE 'it has format 1, and this role may not migrate it. Run `trueact calls list` once as the'
        ' owner of its tables.';
END $leave$
"""
_UNCONVERTED = (
    "SELECT id, progress IS NULL, CASE WHEN progress IS NULL THEN intent END FROM trueact.calls"
    " WHERE id > $1 ORDER BY id LIMIT $2::bigint"
)
_CONVERT = """UPDATE trueact.calls SET
    state = coalesce($2, state), namespace = coalesce($3, namespace), intent = $4, progress = $5
WHERE id = $1 AND progress IS NULL"""
# Behind a pooler, the server may have restarted and lost some batches without our knowing.
_END_MIGRATION = """UPDATE trueact.format SET migrating = false
WHERE NOT EXISTS (SELECT FROM trueact.calls WHERE progress IS NULL)"""
_LOCK = f"SELECT pg_advisory_xact_lock(hashtextextended($1, {_SEED}))"
# `local` skips the standby, and `remote_write` its disk. Only `remote_apply` is stronger than `on`.
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', true)"
    " WHERE current_setting('synchronous_commit') <> 'remote_apply'"
)
_NOT_DURABLE = "SET LOCAL synchronous_commit = off"
# The start of the transaction, so that a lease is never judged by a later clock.
_NOW = "extract(epoch FROM now())"
_COLUMNS = "id, version, updated_at, state, intent, progress"
_SELECT = f"SELECT {_COLUMNS} FROM trueact.calls"
_CALL_WRITE = f"""SELECT at, stored, blocked_by, {_COLUMNS} FROM (
    SELECT at, stored, blocked_by, (obstacle).*
    FROM trueact.write($1, $2::bigint, $3, $4, $5, $6::float8, $7, $8, $9::json, $10::json)
) AS reply"""
# Rows are locked, as a lock for each id would overflow the server's table of locks. One that is
# being written is skipped, so that it holds up no other.
_RENEW = f"""WITH wanted AS (
    SELECT * FROM json_to_recordset($1::json) AS (id text COLLATE "C", was bigint, news text)
), free AS (
    SELECT id, was, news FROM wanted, LATERAL (
        SELECT FROM trueact.calls WHERE id = wanted.id AND version = was
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS locked
), renewed AS (
    UPDATE trueact.calls SET
        version = greatest(was + 1, {_NOW} * 1000000), updated_at = {_NOW},
        progress = coalesce(news, progress)
    FROM free WHERE calls.id = free.id RETURNING calls.id, version
)
SELECT {_NOW}::numeric, json_object_agg(id, version), (
    SELECT json_agg(json_build_array({_COLUMNS})) FROM trueact.calls
    WHERE id = ANY (ARRAY(SELECT id FROM wanted EXCEPT SELECT id FROM renewed))
) FROM renewed"""
# The planner would read the whole table, and would take longer to compile the query than to run it.
_BY_INDEX = "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"
_FACTS = f"""SELECT {_EXISTS}, current_setting('server_version_num'),
    current_setting('server_encoding'), current_setting('fsync'),
    current_setting('transaction_read_only'),
    current_setting('synchronous_standby_names') = '' AND EXISTS (SELECT FROM pg_stat_replication),
    has_database_privilege(current_database(), 'CREATE') OR EXISTS (
        SELECT FROM pg_namespace WHERE nspname = 'trueact' AND has_schema_privilege(oid, 'CREATE')
    )"""
# Format 1 has no column `migrating`.
_FORMAT = """SELECT version - coalesce((to_jsonb(f) ->> 'migrating')::boolean::int, 0), (
    SELECT bool_and(has_table_privilege(name, needed)) FROM
        unnest('{trueact.calls,trueact.holds}'::text[]) name,
        unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) needed
) FROM trueact.format f"""
_NO_FSYNC = Risk(
    True, "PostgreSQL has fsync = off, so a power cut can lose any call.", "Set fsync = on."
)
_READ_ONLY = Risk(
    True,
    "The server is read-only, so no protected write can be sent.",
    "Name the primary, or add ?target_session_attrs=read-write.",
)
_ASYNCHRONOUS = Risk(
    False,
    "The server's replicas are asynchronous, so a failover can lose the last calls.",
    "Set synchronous_standby_names, if one of them may be promoted.",
)
_NO_RIGHTS = Risk(
    True,
    "This role may not create or write the ledger's tables, so no protected write can be sent.",
    "Grant it CREATE on the database, or once the ledger exists: GRANT SELECT, INSERT, UPDATE,"
    " DELETE ON ALL TABLES IN SCHEMA trueact.",
)

_Loader = Callable[..., Stored]


class PostgresLedger(Ledger):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._passwords = Passwords(url)
        self._options = _options(url)
        self._pool = pool.Pool(self._connect, _CONNECTIONS, has_said_goodbye)
        self._has_existed = False

    def exists(self) -> bool:
        with closing(pool.Pool(lambda: psycopg.connect(**self._options))) as unprepared:
            return self._transact([f"SELECT {_EXISTS}"], among=unprepared) == [["t"]]

    def survey(self) -> Survey:
        with closing(pool.Pool(lambda: psycopg.connect(**self._options))) as unprepared:
            (facts,) = self._transact([_FACTS], among=unprepared)
            exists, version, encoding, fsync, is_read_only, is_asynchronous, may_write = facts
            _refuse_unfit(int(version), encoding)
            found = Survey(entries=self.entries)
            if exists == "t":
                rows = self._transact([_FORMAT], among=unprepared)
                if len(rows) != 1:
                    raise LedgerError("The PostgreSQL ledger does not say which format it has.")
                found.format, may_write = int(rows[0][0]), rows[0][1]
        risks = {
            _NO_FSYNC: fsync == "off",
            _READ_ONLY: is_read_only == "on",
            _ASYNCHRONOUS: is_asynchronous == "t",
            _NO_RIGHTS: may_write == "f",
        }
        found.risks = [risk for risk, is_there in risks.items() if is_there]
        return found

    def read(self, entry_id: str) -> Reply:
        now, found = self._select(load, "WHERE id = $1", entry_id)
        return Reply(now, 0, found[0] if found else None)

    def write(
        self,
        entry: Stored,
        durable: bool,
        unless_held: Sequence[str] = (),
        whole: bool = True,
        is_urgent: bool = False,
    ) -> Reply:
        holds, conversation, lifetime = entry.listing()
        write = (
            *(_CALL_WRITE, entry.id, entry.version, entry.namespace, entry.state, conversation),
            *(lifetime, entry.intent() if whole else None, entry.progress()),
            *(_json(holds), _json(unless_held)),
        )
        ((now, stored, blocked_by, *found),) = self._transact(
            [_DURABLE if durable else _NOT_DURABLE], write, is_urgent=is_urgent
        )
        if stored:
            return Reply(float(now), int(stored))
        return Reply(float(now), 0, _load(load, found) if any(found) else None, blocked_by or None)

    def renew(self, records: Sequence[Record]) -> Renewed:
        wanted = [{"id": r.id, "was": r.version, "news": unstored_progress(r)} for r in records]
        ((now, renewed, refused),) = self._transact(
            [_NOT_DURABLE], [_BY_INDEX], (_RENEW, _json(wanted)), is_urgent=True
        )
        answers = json.loads(renewed or "{}")
        for *row, progress in json.loads(refused or "[]"):
            answers[row[0]] = _load(load_listed, [*row, progress or ""])
        return float(now), [answers.get(each.id) for each in records]

    def take_back(self, record: Record) -> Reply:
        return self.write(record, durable=False, is_urgent=True)

    def recent(self, conversation_hash: str, limit: int) -> Reply:
        where = "WHERE conversation = $1 ORDER BY updated_at DESC LIMIT $2::bigint"
        return listed(*self._select(load_listed, where, conversation_hash, limit))

    def holders(self, hold: str, limit: int) -> Reply:
        where = "WHERE id IN (SELECT id FROM trueact.holds WHERE name = $1 LIMIT $2::bigint)"
        return listed(*self._select(load, where, hold, limit))

    def entries(
        self, namespace: str, states: Collection[str], containing: str = ""
    ) -> Iterator[Stored]:
        query = f"""{_SELECT} WHERE namespace = $1 AND state = $2 AND id > $3
            AND ($4 = '' OR strpos(intent, $4) > 0) ORDER BY id LIMIT {_PAGE}"""
        for state in states:
            after: str | None = ""
            while after is not None:
                rows = self._transact((query, namespace, state, after, containing))
                page = [_load(load_listed, row) for row in rows]
                after = page[-1].id if len(page) == _PAGE else None
                yield from page

    def ids_from(
        self, prefix: str, namespace: str, states: Collection[str], limit: int
    ) -> list[str]:
        # The OFFSET keeps the planner from preferring the index of states.
        query = """SELECT id FROM (
            SELECT id, namespace, state FROM trueact.calls WHERE id >= $1 AND id < $2 OFFSET 0
        ) AS near WHERE namespace = $3 AND $4::jsonb ? state LIMIT $5::bigint"""
        values = prefix, f"{prefix}~", namespace, _json([*states]), limit
        return [entry_id for (entry_id,) in self._transact([_BY_INDEX], (query, *values))]

    def expired(self, limit: int, skip: int = 0) -> list[str]:
        query = f"""SELECT id FROM trueact.calls WHERE expires_at <= {_NOW}
            ORDER BY expires_at LIMIT $1::bigint OFFSET $2::bigint"""
        return [entry_id for (entry_id,) in self._transact((query, limit, skip))]

    def delete(self, entry: Stored) -> bool:
        query = "DELETE FROM trueact.calls WHERE id = $1 AND version = $2::bigint RETURNING id"
        return bool(
            self._transact([_NOT_DURABLE], (_LOCK, entry.id), (query, entry.id, entry.version))
        )

    def disconnect(self) -> None:
        self._pool.close()

    def _select(
        self, loader: _Loader, where: str, *values: str | int
    ) -> tuple[float, list[Stored]]:
        query = f"""SELECT * FROM (SELECT {_NOW}) a LEFT JOIN ({_SELECT} {where}) b ON true
            ORDER BY updated_at DESC"""
        rows = self._transact((query, *values))
        return float(rows[0][0]), [_load(loader, row[1:]) for row in rows if any(row[1:])]

    def _transact(
        self,
        *statements: Statement,
        among: pool.Pool[Connection] | None = None,
        is_urgent: bool = False,
    ) -> list[Row]:
        try:
            return (among or self._pool).use(lambda each: transact(each, *statements), is_urgent)
        except (psycopg.Error, OSError, UnicodeError) as error:
            reason = self._passwords.hide(str(error))
        raise LedgerError(f"Cannot use the PostgreSQL ledger: {reason}")

    def _connect(self) -> Connection:
        refuse_if_sealed()
        connection = psycopg.connect(**self._options)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: Connection) -> None:
        has_existed = self._has_existed
        settings = "current_setting('server_encoding'), current_setting('fsync')"
        ((exists, encoding, fsync),) = transact(connection, [f"SELECT {_EXISTS}, {settings}"])
        _refuse_unfit(connection.info.server_version, encoding)
        if fsync == "off":
            log_once("trueact.ledger_not_durable", store="PostgreSQL", advice="Set fsync = on.")
        if exists == "f":
            if has_existed:
                log("error", "trueact.ledger_replaced", store="PostgreSQL")
            transact(connection, (_LOCK, "schema"), [_CREATE])
        ((version,),) = transact(connection, ["SELECT max(version) FROM trueact.format"])
        if version == "1":
            transact(connection, (_LOCK, "schema"), [_LEAVE_FORMAT_1])
        elif version != str(FORMAT):
            raise LedgerError(
                f"The PostgreSQL ledger has format {version or 'unknown'}, and this version of"
                f" Trueact reads up to format {FORMAT}. Upgrade Trueact."
            )
        while transact(connection, ["SELECT FROM trueact.format WHERE migrating"]):
            _migrate(connection)
        self._has_existed = True


def _refuse_unfit(server_version: int, encoding: str) -> None:
    if (major := server_version // 10_000) < MINIMUM:
        raise LedgerError(
            f"The ledger's server is PostgreSQL {major}, and Trueact needs {MINIMUM} or later."
        )
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise LedgerError(
            f"The PostgreSQL ledger's database is in {encoding}, which cannot hold every"
            " result. Use a database in UTF8."
        )


def _migrate(connection: Connection) -> None:
    after = ""
    while rows := transact(connection, (_UNCONVERTED, after, format_1.BATCH)):
        converted = format_1.convert((name, data) for name, is_old, data in rows if is_old == "t")
        transact(connection, [_NOT_DURABLE], *((_CONVERT, *row) for row in converted))
        after = rows[-1][0]
    transact(connection, [_END_MIGRATION])


def _options(url: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(url) if is_unambiguous(url) else None
    except (psycopg.Error, UnicodeError):
        given = None
    if given is None:
        raise malformed("PostgreSQL", "postgresql://user:password@host:5432/database")
    defaults = {
        "connect_timeout": round(pool.TIMEOUT),
        "keepalives_idle": 60,  # So that no firewall forgets an idle connection.
        "fallback_application_name": "trueact",
    }
    return defaults | given | {"client_encoding": "UTF8"}


def _json(items: Sequence[object]) -> str:
    return json.dumps(list(items), ensure_ascii=False)


def _load(loader: _Loader, row: Row) -> Stored:
    entry_id, version, updated_at, *rest = row
    return loader(entry_id, int(version), float(updated_at), *rest)
