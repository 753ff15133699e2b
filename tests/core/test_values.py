"""Stored values come back as they were, and canonical forms say which values are the same."""

import dataclasses
import enum
import importlib.util
import json
import math
import sys
import uuid
from collections import Counter, OrderedDict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PrivateAttr,
    RootModel,
    SecretStr,
    field_validator,
)

from tests.support.bank import stored
from tests.support.telemetry import run_fresh, run_script
from trueact import current, verified
from trueact._core.limits import MAX_DEPTH, MAX_VALUE_BYTES
from trueact._engine.identity import provider_key
from trueact._ledger.urls import current_ledger
from trueact._values.codec import Unencodable, decode, encode
from trueact._values.digest import canonical, digest

T = TypeVar("T")
hooks_run = []


class Colour(enum.Enum):
    RED = "red"
    LAUNCH = date(2020, 1, 1)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Box(Generic[T]):
    content: T


@dataclasses.dataclass
class Line:
    cents: int

    def __post_init__(self):
        self.cents *= 100
        self.tax = self.cents // 10


class Page(BaseModel, Generic[T]):
    items: T


class Invoice(BaseModel):
    model_config = ConfigDict(extra="allow")

    source: str = Field(alias="target")
    target: str = Field(alias="source")
    total: Decimal = Field(default=Decimal(1), exclude=True)
    note: str = "none"
    _seen: list = PrivateAttr(default_factory=list)

    @field_validator("total")
    @classmethod
    def double(cls, total):
        return total * 2


class Hooked(BaseModel):
    count: int
    _label: str

    def model_post_init(self, _):
        hooks_run.append(self)
        self.count += 1
        self._label = "ready"


class Tags(RootModel[list[Decimal]]):
    pass


class Order:
    class Status(enum.Enum):
        OPEN = 1


class Ticket:
    class Status(enum.Enum):
        CLOSED = 1


PARIS = ZoneInfo("Europe/Paris")
SAMPLES = {
    "decimal": [Decimal("1.10"), Decimal("-0"), Decimal("NaN"), Fraction(1, 3)],
    "floats": [math.nan, -math.inf, -0.0, 1.0, 1, True],
    "text": {"\ud800": "\udfff\0🙂", "$": "os:system", "v": b"\xff"},
    "times": [date.min, time(1, 2, 3, 4, UTC), timedelta.max, timedelta(microseconds=-1)],
    "moments": [datetime.max, datetime(2020, 1, 1, tzinfo=timezone(timedelta(seconds=61)))],
    "repeated hour": datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    "skipped hour": datetime(2024, 3, 31, 2, 30, tzinfo=PARIS),
    "containers": [(1, [2]), {3}, frozenset({4}), deque([5]), OrderedDict(b=1), Counter("aab")],
    "keys": {1: "int", "1": "str", (1,): "tuple", None: "none", Colour.RED: "enum"},
    "textual": [uuid.UUID(int=1), Path("/a"), ip_address("::1"), HttpUrl("https://a.test/b")],
    "enums": [Colour.RED, Colour.LAUNCH, Access(3), Order.Status.OPEN, Ticket.Status.CLOSED],
    "dataclasses": [Box(Decimal(1)), Line(3), Point(Box(1))],
    "aliases": Invoice(target="a", source="b", total=5, more=Decimal(2)),
    "generics": [Page[list[Line]](items=[Line(1)]), Page[Decimal](items=1), Page(items=(1,))],
    "root model": Tags(["1.0"]),
}


@pytest.mark.usefixtures("run")
class TestReplay:
    @pytest.mark.parametrize("name", SAMPLES)
    def test_it_has_the_same_types_with_no_annotation(self, name):
        effects = []

        @verified
        def fetch():
            effects.append(name)
            return {"nested": [SAMPLES[name]]}

        first, again = fetch(), fetch()
        assert again is not first
        assert (repr(again), effects) == (repr(first), [name])

    def test_a_huge_integer_as_argument_and_result(self, flavour):
        effects = []

        @flavour.verified()
        def negate(number):
            effects.append(number)
            return -number

        assert [negate(10**5000), negate(10**5000)] == [-(10**5000)] * 2
        assert len(effects) == 1

    @pytest.mark.parametrize("item", [1, float("nan"), "\ud83d\ude00", "__parent__"])
    def test_the_tool_gets_the_callers_own_list_and_the_check_a_copy(self, item):
        given, checked = [item], []

        def holds(items):
            checked.append(items)
            return bool(current().key)

        verified(postcondition=holds)(lambda items: items.append("done"))(given)
        assert (given, checked) == ([item, "done"], [[item]])

    def test_changing_a_result_does_not_change_its_replay(self, flavour):
        @flavour.verified()
        def fetch():
            return {"items": [1]}

        fetch()["items"].append(2)
        fetch()["items"].append(3)
        assert fetch() == {"items": [1]}


class TestClasses:
    def test_a_model_is_whole(self):
        invoice = SAMPLES["aliases"]
        again = decode(encode(invoice))
        assert again == invoice
        assert again.model_dump(exclude_unset=True) == invoice.model_dump(exclude_unset=True)
        assert again._seen == []

    def test_hooks_do_not_change_the_value_twice(self):
        line, hooked = decode(encode([Line(3), Hooked(count=1)]))
        assert vars(line) == {"cents": 300, "tax": 30}
        assert (hooked.count, hooked._label) == (2, "ready")

    def test_nested_classes_of_one_name_are_kept_apart(self):
        value = (Order.Status.OPEN, Ticket.Status.CLOSED)
        assert decode(encode(value), tuple[Order.Status, Ticket.Status]) == value

    def test_a_local_class(self):
        @dataclasses.dataclass
        class Local:
            n: int

        assert decode(encode(Local(1))) == Local(1)

    @pytest.mark.parametrize(
        ("value", "optional", "required"),
        [(Point(1, 0), "y", "x"), (Invoice(source="a", target="b"), "note", "source")],
    )
    def test_a_field_added_since_needs_a_default(self, value, optional, required):
        data = json.loads(encode(value))
        del data["v"][optional]
        assert decode(json.dumps(data)) == value
        del data["v"][required]
        with pytest.raises(Unencodable):
            decode(json.dumps(data))


APP = """
from __future__ import annotations
import dataclasses, decimal, enum, typing, pydantic, trueact

T = typing.TypeVar("T")
class Kind(enum.Enum):
    SALE = 1
@dataclasses.dataclass
class Line:
    kind: Kind
    price: decimal.Decimal
class Page(pydantic.BaseModel, typing.Generic[T]):
    items: T

def page():
    return Page[list[Line]](items=[Line(Kind.SALE, decimal.Decimal("1.50"))])
def effect():
    with open("effects", "a") as file:
        file.write("x")
    return page()

@trueact.verified(key="order")
def annotated(order: Page[list[Line]]) -> Page[list[Line]]:
    return effect()
@trueact.verified(key="order")
def bare(order):
    return {"page": effect()}
"""


def test_a_fresh_process_and_a_renamed_module(tmp_path):
    def call(module, script, how=run_script):
        how(
            f"import os; os.chdir({str(tmp_path)!r}); from {module} import *",
            script,
            PYTHONPATH=tmp_path,
        )

    (tmp_path / "old.py").write_text(APP)
    call("old", "annotated(page()); bare('a')", run_fresh)  # With another hash seed.
    call("old", "assert bare('a') == {'page': page()}")
    (tmp_path / "old.py").rename(tmp_path / "new.py")
    call(
        "new",
        """
        again = annotated(page())
        assert again == page() and type(again) is type(page())
        import pytest
        pytest.raises(trueact.ResultLost, bare, "a")
        """,
    )
    assert (tmp_path / "effects").read_text() == "xx"


_hashable = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=["Cs"]))  # The default, which is slow to work out.
    | st.sampled_from(["$", "v", "\ud800", *Colour])
    | st.binary()
    | st.decimals(allow_nan=False)
    | st.datetimes(timezones=st.sampled_from([None, UTC, PARIS]))
    | st.timedeltas()
    | st.uuids()
)
_values = st.recursive(
    _hashable,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(_hashable, inner)
        | st.builds(Box, inner)
        | st.builds(Point, inner)
        | st.builds(Page, items=inner)
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(_values)
def test_any_value_survives_with_its_identity(value):
    again = decode(encode(value))
    assert repr(again) == repr(value)
    assert digest(canonical(again)) == digest(canonical(value))


@dataclasses.dataclass
class Scratch:
    path: str

    def __del__(self):
        hooks_run.append(self.path)


class Remote(PurePosixPath):
    def __new__(cls, *parts):
        hooks_run.append(parts)
        return super().__new__(cls, *parts)


class TestTampering:
    @pytest.mark.parametrize(
        "name",
        [
            "os:system",
            "subprocess:Popen",
            "builtins:eval",
            "builtins:type",
            "io:FileIO",
            "pathlib:Path.touch",
            "planted:Anything",
            f"{__name__}:Scratch",
            f"{__name__}:Remote",
            f"{__name__}:Hooked",
            "",
            ["list"],
        ],
    )
    @pytest.mark.parametrize("content", ["touch marker", {"path": "marker", "count": 1}])
    def test_nothing_is_imported_or_called(self, name, content, tmp_path, monkeypatch):
        (tmp_path / "planted.py").write_text("open('marker', 'w').close()")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("trueact._values.codec._encoded_classes", {})
        hooks_run.clear()
        with pytest.raises(Unencodable):
            decode(json.dumps({"$": name, "v": content, "set": []}))
        assert (hooks_run, (tmp_path / "marker").exists()) == ([], False)

    def test_a_lazy_module_is_not_woken(self, tmp_path, monkeypatch):
        (tmp_path / "lazy.py").write_text("open(__file__ + '.woken', 'w').close()")
        spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
        module = importlib.util.module_from_spec(spec)
        importlib.util.LazyLoader(spec.loader).exec_module(module)
        monkeypatch.setitem(sys.modules, "lazy", module)
        with pytest.raises(Unencodable):
            decode('{"$": "lazy:Anything", "v": {}}')
        assert not (tmp_path / "lazy.py.woken").exists()

    @pytest.mark.parametrize(
        "text",
        [
            "",
            '{"$": "tuple"}',
            "[" * 100_000,
            '{"$": "datetime", "v": "2020-01-01", "zone": "../../etc/passwd"}',
        ],
        ids=["empty", "no content", "deep", "zone"],
    )
    def test_malformed_data(self, text):
        with pytest.raises(Unencodable):
            decode(text)


class TestLimits:
    @pytest.mark.parametrize("convert", [encode, canonical])
    def test_depth_and_cycles(self, convert):
        deep, cycle = 1, []
        cycle += [cycle, cycle]
        for _ in range(MAX_DEPTH):
            deep = [deep]
        assert convert(deep)
        for value in ([deep], cycle):
            with pytest.raises(Unencodable, match="nested"):
                convert(value)

    def test_size(self):
        assert len(encode("x" * (MAX_VALUE_BYTES - 2))) == MAX_VALUE_BYTES
        with pytest.raises(Unencodable, match="32 MiB"):
            encode("x" * (MAX_VALUE_BYTES - 1))

    @pytest.mark.parametrize("value", [SecretStr("hunter2"), iter(["hunter2"]), OSError("hunter2")])
    def test_the_refusal_does_not_quote_the_value(self, value):
        with pytest.raises(Unencodable) as refusal:
            encode(Page(items=[value]))
        assert "hunter2" not in str(refusal.value)


class TestCanonicalForms:
    @pytest.mark.parametrize(
        ("one", "other"),
        [
            (1, 1.0),
            (0, -0.0),
            (math.nan, float("nan")),
            ([1, 2], (1, 2)),
            ({"a": 1, 2: 3}, OrderedDict([(2, 3), ("a", 1)])),
            ({8, 0}, frozenset([0, 8])),
            (Decimal("1.50"), Decimal("15E-1")),
            (Decimal("0.00"), Decimal("-0")),
            (datetime(2020, 1, 1, 1, tzinfo=PARIS), datetime(2020, 1, 1, tzinfo=UTC)),
            (datetime.min.replace(tzinfo=PARIS), datetime.min.replace(tzinfo=PARIS)),
            (Colour.RED, "red"),
            (uuid.UUID(int=1), str(uuid.UUID(int=1))),
            (Page[int](items=1), Page(items=1)),
        ],
    )
    def test_the_same(self, one, other):
        assert digest(canonical(one)) == digest(canonical(other))

    def test_a_dict_is_sorted_as_any_other_mapping_is(self):
        keys = ["a", "a b", "a!", 'a"', "a\n", "A", "é", "z", "\ud800", ""]
        plain = dict.fromkeys(keys, 1)
        assert canonical(plain) == canonical(OrderedDict(plain))
        assert [key for key, _ in canonical(plain)["map"]] != sorted(keys)

    def test_all_different(self):
        values = [None, "", 0, False, [], {}, set(), b"", 1, True, "1", [1], {1}, b"1", {1: 1}]
        values += [{"1": 1}, [[1, 1]], {"map": []}, [1, 2], [2, 1], ["a,b"], ["a", "b"], "A", "a"]
        values += [2**53, 2**53 + 1, 0.1 + 0.2, 0.3, 10**5000, 10**5000 + 1, "\ud800", "\ud801"]
        values += [Decimal(10**40), Decimal(10**40 + 1), Decimal(1), Decimal(-1), Decimal(10)]
        values += [datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC), date(2020, 1, 1)]
        values += [Box(1), {"content": 1}, SecretStr("x"), SecretStr("y"), timedelta(1)]
        assert len({digest(canonical(value)) for value in values}) == len(values)

    def test_format_1_does_not_drift(self):
        """If this fails, an upgrade would forget every business key in users' ledgers."""

        @verified(key="order", name="charge")
        def charge(order, details):
            return current().key

        key = charge("A-1", {"total": Decimal("1.50"), "at": date(2020, 1, 2), "box": Box({2, 1})})
        record = current_ledger().read(stored()[0].id).record
        assert record.id == digest(
            "tenant", digest("subject", ["", None, "charge", None], ["key", {"order": "A-1"}])
        )
        assert key == provider_key(record.id, record.fingerprint, 0)
        assert key == "0e3ca453-3df1-40be-a167-6050e9c70dc9"
