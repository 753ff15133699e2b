"""The table of markers. Each attempt has a random id, and the first to insert that id wins.

The tool's transaction inserts it as `committed`, just before its commit. A check inserts it as
`absent`. If that commit is in flight, the check waits for it. If the check comes first, the commit
fails. So either answer is final.

One more row holds the table's own random id. A table that was dropped or emptied has another, and
so is never taken to know of an earlier attempt.

No value here comes from a user, so none needs a driver's own style of parameters.
"""

import contextlib
import os
import re
import time
from collections.abc import Hashable
from typing import NamedTuple

from trueact._core.errors import ConfigError
from trueact._core.logs import log_once
from trueact._values.digest import digest
from trueact.services._sql_database import Database, Link

KEPT_DAYS = 30
_REFRESH = 3600.0
# After a lost commit the server may not notice that we have gone, and would keep the marker locked.
IDLE_SECONDS = 10
_LOCK_SECONDS = 15
# What calls a volatile function when it is read, by its own rule or policy, or by another's.
_VIEWS = """
WITH RECURSIVE uses AS (
    SELECT coalesce(ev_class, polrelid) AS id, refclassid, refobjid FROM pg_depend
    LEFT JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid
    LEFT JOIN pg_policy p ON classid = 'pg_policy'::regclass AND p.oid = objid
    WHERE classid IN ('pg_rewrite'::regclass, 'pg_policy'::regclass)
), found AS (
    SELECT id FROM uses JOIN pg_proc f ON f.oid = refobjid
    WHERE refclassid = 'pg_proc'::regclass AND provolatile = 'v'
    UNION SELECT uses.id FROM uses JOIN found ON found.id = refobjid
    WHERE refclassid = 'pg_class'::regclass
) SELECT array_agg(DISTINCT lower(relname::text)) FROM pg_class c JOIN found ON c.oid = id
"""


class Table(NamedTuple):
    id: str
    places: set[Hashable]
    seen_at: float
    views: list[str]


class Markers:
    def __init__(self, database: Database, schema: str | None) -> None:
        if schema is not None and database.is_sqlite:
            raise ConfigError(
                "services.sql(schema=...) is for PostgreSQL. Leave it out for SQLite."
            )
        if not isinstance(schema, str | None) or not re.fullmatch(r"(?a)\w{1,63}", schema or "_"):
            raise ConfigError("services.sql(schema=...) takes a name of letters, digits and _.")
        self._database, self._is_sqlite = database, database.is_sqlite
        # In full, since a tool may set its own `search_path`.
        self._schema = "main" if database.is_sqlite else schema or "public"
        self._name = f'"{self._schema}".trueact_markers'
        self._table: Table | None = None

    def known(self) -> Table | None:
        table = self._table
        return table if table and time.monotonic() - table.seen_at < _REFRESH else None

    def forget(self) -> None:
        self._table = None

    def prepare(self) -> Table:
        """Create the table if need be, and delete old markers."""

        def job(link: Link) -> Table:
            table = self._look_up(link)
            self._clean_up(link)
            return table

        return self._database.use(job)

    def insert(self, attempt: str) -> str:
        if self._is_sqlite:  # A commit that found the file locked may be tried again.
            again = "value = CASE WHEN value = 'committed' THEN value END"  # NULL is refused.
            row = f"VALUES ('{attempt}', 'committed') ON CONFLICT (id) DO UPDATE SET {again}"
        else:
            limit = f"set_config('idle_in_transaction_session_timeout', '{IDLE_SECONDS}s', true)"
            row = f"SELECT '{attempt}', 'committed' FROM {limit}"
        return f"INSERT INTO {self._name} (id, value) {row}"

    def decide(self, attempt: str) -> tuple[bool, str]:
        """Whether the attempt has committed, for good, and the id of the table that says so."""

        def job(link: Link) -> tuple[bool, str]:
            self._look_up(link)
            has_committed = self._settle(link, attempt, "absent") == "committed"
            return has_committed, self._look_up(link).id

        return self._database.use(job)

    def _look_up(self, link: Link) -> Table:
        if not self._exists(link):
            self._create(link)
        table_id = self._read(link, "table") or self._settle(link, "table", os.urandom(8).hex())
        views = [] if self._is_sqlite else sorted(link.run(_VIEWS) or ())
        if views:  # An attempt that did not know of one may have written through it unseen.
            table_id += f"/{digest(views)[:8]}"
        table = self._table = Table(table_id, link.places, time.monotonic(), views)
        return table

    def _read(self, link: Link, id: str) -> str:
        return str(link.run(f"SELECT value FROM {self._name} WHERE id = '{id}'") or "")

    def _settle(self, link: Link, id: str, value: str) -> str:
        limit = f"FROM set_config('lock_timeout', '{_LOCK_SECONDS}s', true)" * (not self._is_sqlite)
        row = f"SELECT '{id}', '{value}' {limit} WHERE true"
        try:
            link.run(f"INSERT INTO {self._name} (id, value) {row} ON CONFLICT DO NOTHING")
        except Exception:  # Under a strict isolation level, that is how losing the race ends.
            if not self._read(link, id):
                raise
        return self._read(link, id)

    def _exists(self, link: Link) -> bool:
        if self._is_sqlite:
            return bool(link.run("SELECT 1 FROM sqlite_master WHERE name = 'trueact_markers'"))
        where = f"schemaname = '{self._schema}' AND tablename = 'trueact_markers'"
        return bool(link.run(f"SELECT 1 FROM pg_tables WHERE {where}"))

    def _create(self, link: Link) -> None:
        columns = (
            "id text PRIMARY KEY, value text NOT NULL, at timestamptz DEFAULT CURRENT_TIMESTAMP"
        )
        table = f"CREATE TABLE {self._name} ({columns})"
        index = f"CREATE INDEX ON {self._name} (at)"
        if self._is_sqlite:  # With no rowid, a marker leaves the tool's `last_insert_rowid` alone.
            table += " WITHOUT ROWID"
            index = "CREATE INDEX trueact_markers_at ON trueact_markers (at)"
        try:
            link.run(table)
        except Exception as error:
            if self._exists(link):  # Another worker was first.
                return
            if self._is_sqlite:  # It has no rights to lack, and may only be locked.
                raise
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f"services.sql() cannot create its table, so nothing was sent: {reason}. Give it"
                f" another schema=..., or have an owner run: {table}; {index};"
                f" GRANT SELECT, INSERT, DELETE ON {self._name} TO your_role;"
            ) from error
        with contextlib.suppress(Exception):  # It only speeds up the clean-up.
            link.run(index)

    def _clean_up(self, link: Link) -> None:
        days = f"{KEPT_DAYS} days"
        oldest = f"datetime('now', '-{days}')" if self._is_sqlite else f"now() - interval '{days}'"
        old = f"FROM {self._name} WHERE at < {oldest} AND id <> 'table'"
        try:
            if link.run(f"SELECT 1 {old} LIMIT 1"):  # Even an empty DELETE takes SQLite's lock.
                link.run(f"DELETE {old}")
        except Exception:
            advice = f"Old rows of {self._name} could not be deleted. Grant DELETE on it."
            log_once("trueact.markers_not_deleted", advice=advice)
