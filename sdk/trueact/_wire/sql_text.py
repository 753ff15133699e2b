"""What an SQL statement does, as far as its words tell."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    OTHER = auto()  # It reads, or sets something up.
    ROWS = auto()  # It writes, unless its count of rows is 0.
    WRITE = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()


class Meaning(NamedTuple):
    kind: Kind
    savepoint: str = ""
    has_commit: bool = False  # A script that commits somewhere along its way.

    @property
    def is_write(self) -> bool:
        return self.kind in (Kind.ROWS, Kind.WRITE)


_LITERALS = re.compile(r"'[^']*'|--[^\n]*|/\*.*?(?:\*/|\Z)|(\$\w*\$).*?(?:\1|\Z)", re.DOTALL)
_KINDS = re.compile(
    r"""[\s(]*(?:
        (?P<ROWS>(?:INSERT|UPDATE|DELETE|REPLACE|MERGE|UPSERT)\b)
      | (?P<WRITE>
            (?:CALL|DO|EXEC|EXECUTE|NOTIFY|TRUNCATE|DROP|ALTER|RENAME|GRANT|REVOKE)\b
          | LOAD\s+DATA\b | COPY\s[^(]*(?:\([^)]*\)\s*)?\bFROM\b
          | CREATE\s+(?:ROLE|USER|DATABASE)\b
          | EXPLAIN\b.*\bANALYZE\b.*\b(?:INSERT|UPDATE|DELETE|MERGE)\b
          | WITH\b.*[()]\s*(?:INSERT|UPDATE|DELETE|MERGE|REPLACE\s+INTO)\b
          # A function that is called for its own sake, unless its name says that it only reads.
          | SELECT\s+(?:\*\s+FROM\s+)?(?:\w+\.)?
            (?!(?:get|list|find|search|is|has|to|current|json\w*|sqlite|last|date|array)_
              |pg_(?!notify)|(?:now|version|exists|coalesce|cast|count|set_config|nextval|currval
              |lastval|changes|date|datetime|strftime|random|unnest|generate_series|database
              |gen_random_uuid|release_lock)\b)
            \w+\(.*\)(?:\s+AS\s+\w+)?\s*$
        )
      | (?P<COMMIT>(?:COMMIT|END)\b)
      | ROLLBACK\s+(?:\w+\s+)?TO\s+(?:SAVEPOINT\s+)?(?P<ROLLBACK_TO>\S+)
      | (?P<ROLLBACK>(?:ROLLBACK|ABORT)\b)
      | SAVEPOINT\s+(?P<SAVEPOINT>\S+)
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_FROM_A_TABLE = re.compile(r"(?is)[\s(]*SELECT\b.*\)[^(]*\bFROM\b")
_A_QUERY = re.compile(r"(?i)(?:^|;)[\s(]*(?:SELECT|WITH|VALUES)\b")
_A_CALL = re.compile(
    r"""\b(?!(?:
        all|and|any|as|by|distinct|else|exists|filter|from|having|in|join|lateral|not|on|or|over
      | row|select|then|union|using|values|when|where|numeric|varchar|cast|coalesce|nullif
      | count|sum|min|max|avg|abs|round|greatest|least|lower|upper|length|trim|concat|substring
      | now|extract|date|date_trunc|to_char|unnest|generate_series|row_number|(?:array|string)_agg
      | current_setting|set_config|version|pg_advisory\w+
    )\b)\w+"?\s*\(""",
    re.VERBOSE | re.IGNORECASE,
)

_TARGET = re.compile(
    r'(?i)\b(?:INTO|UPDATE|DELETE\s+FROM)\s+(?:ONLY\s+)?((?:(?:"[\w $-]+"|\w++)\.?){1,2}+)'
)
# Whether the table can write with no row counted, and whether this transaction has written.
# A row's trigger runs with no row counted only if it comes first.
_MAY_HAVE_WRITTEN = """SELECT EXISTS (
    SELECT FROM pg_class c WHERE c.oid = to_regclass('{table}') AND (relhasrules OR EXISTS (
        SELECT FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE tgrelid = c.oid
        AND tgtype & 3 <> 1
        AND prosrc ~* '[[:<:]](insert|update|delete|merge|perform|execute|call)[[:>:]]'
    ))
), txid_current_if_assigned() IS NOT NULL"""


def question_about(text: str) -> str | None:
    """For PostgreSQL, once a write has counted no row. The name has no quote that could end it."""
    target = _TARGET.search(_LITERALS.sub(" ", text))
    return _MAY_HAVE_WRITTEN.format(table=target[1]) if target else None


def may_hide_a_write(text: str, views: Iterable[str]) -> bool:
    """Whether it names one of these, or calls a function which is not known only to read."""
    bare = _LITERALS.sub(" ", text).lower()
    if any(re.search(rf"(?<!\w){re.escape(view)}(?!\w)", bare) for view in views if view in bare):
        return True
    return bool(_A_QUERY.search(bare) and _A_CALL.search(bare))


def meaning_of(text: str) -> Meaning:
    parts = [_of_one(part) for part in _LITERALS.sub(" ", text).split(";") if part.strip()]
    if len(parts) == 1:
        return parts[0]
    kinds = {part.kind for part in parts}
    kind = next((each for each in (Kind.WRITE, Kind.ROWS, Kind.COMMIT) if each in kinds), None)
    if kind is None:
        return next((part for part in parts if part.kind is not Kind.OTHER), Meaning(Kind.OTHER))
    return Meaning(kind, has_commit=Kind.COMMIT in kinds)


def _of_one(statement: str) -> Meaning:
    found = _KINDS.match(statement)
    if found is None or found.lastgroup is None or _FROM_A_TABLE.match(statement):
        return Meaning(Kind.OTHER)
    kind = Kind[found.lastgroup]
    is_named = kind in (Kind.SAVEPOINT, Kind.ROLLBACK_TO)
    return Meaning(kind, found[found.lastgroup].strip('"`').lower() if is_named else "")
