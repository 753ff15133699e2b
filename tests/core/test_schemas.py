"""What Trueact adds to jsonschema: coercion, bad schemas, bounded work and messages."""

import random
import socket
import subprocess
import sys
import time

import jsonschema
import pytest

from trueact._values.schemas import violation

NAMES = ["a", "b", "c"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
BOUNDS = [
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
]


def some_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {name: some_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(4))}
    return rng.choice([None, True, False, 0, 1, 1.0, 2, 2.5, -1, "", "1", "true", "abc"])


def some_schema(rng, extra, depth=2):
    if rng.random() < 0.1:
        return rng.random() < 0.6

    def part():
        return some_schema(rng, extra, depth - 1)

    def parts():
        return [part() for _ in range(rng.randint(1, 3))]

    choices = [
        lambda: {"type": rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)])},
        lambda: {"enum": [some_value(rng, 1) for _ in range(4)]},
        lambda: {"const": some_value(rng, 1)},
        lambda: {"required": rng.sample(NAMES, 1)},
        lambda: {rng.choice(BOUNDS): rng.randrange(3)},
        lambda: rng.choice(extra),
    ]
    if depth:
        choices += 2 * [
            lambda: {"properties": {name: part() for name in rng.sample(NAMES, 2)}},
            lambda: {rng.choice(["items", "additionalProperties"]): part()},
            lambda: {rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): parts()},
        ]
    return {k: v for make in rng.sample(choices, rng.randint(1, 2)) for k, v in make().items()}


def cases(extra):
    rng = random.Random(1)
    for _ in range(600):
        schema = {
            "$defs": {"x/y": some_schema(rng, [{}], 1)},
            "allOf": [some_schema(rng, [{"$ref": "#/$defs/x~1y"}, *extra])],
        }
        reference = jsonschema.Draft202012Validator(schema)
        for value in (some_value(rng) for _ in range(5)):
            yield value, schema, reference.is_valid(value)


def test_a_sound_schema_gets_the_standard_verdict():
    verdicts = []
    for value, schema, valid in cases([]):
        assert (violation(value, schema) is None) == valid, (value, schema)
        assert not valid or violation(value, schema, coerce=True) is None, (value, schema)
        verdicts.append(valid)
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.7


def test_unknown_keywords_never_fail_a_valid_value():
    unknown = [{"pattern": "^a"}, {"not": {"type": "string"}}, {"patternProperties": {"a": True}}]
    for value, schema, valid in cases(unknown):
        assert not valid or violation(value, schema) is None, (value, schema)


@pytest.mark.parametrize(
    ("value", "schema", "coercible"),
    [
        ("1", {"type": "integer"}, True),
        ("007", {"type": "integer"}, True),
        ("1.5", {"type": "NUMBER"}, True),
        ("True", {"type": "boolean"}, True),
        ("2", {"enum": [1, 2]}, True),
        ("[1]", {"type": "array"}, True),
        ({"a": None}, {"properties": {"a": {"type": "string"}}}, True),
        ({"a": None}, {"properties": {"a": {"type": "string"}}, "required": ["a"]}, False),
        ("1.5", {"type": "integer"}, False),
        ("one", {"type": "integer"}, False),
        ("9", {"type": "integer", "maximum": 5}, False),
        (1, {"type": "string"}, False),
        ("nan", {"type": "number", "maximum": 5}, False),
        ("9" * 5000, {"type": "number", "maximum": 5}, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_coercion(value, schema, coercible):
    assert violation(value, schema)
    assert (violation(value, schema, coerce=True) is None) == coercible


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {"type": "STRING", "nullable": True},
        {"type": "dict"},
        {"type": {}},
        {"required": True, "enum": 3, "anyOf": {}, "minimum": "1"},
        {"$id": 3, "$schema": []},
        {"$ref": "#/nowhere"},
        {"$ref": "#/allOf/x", "allOf": [{}]},
        {"$ref": "other.json#/a"},
        {"$ref": "#"},
        *({union: [{"$ref": "#"}] * 9} for union in ("anyOf", "oneOf", "allOf")),
    ],
)
def test_nullable_malformed_and_endless_schemas_pass(schema):
    assert violation(None, schema) is None


def test_the_rest_of_a_malformed_schema_is_checked():
    count = {"type": "INTEGER", "minimum": 0, "exclusiveMinimum": True, "required": True}
    schema = {"type": "dict", "properties": {"gone": {"$ref": "#/gone"}, "count": count}}
    assert violation({"gone": 1, "count": 1}, schema) is None
    assert violation({"gone": 1, "count": -1}, schema) == "$.count breaks minimum"


def test_a_schema_that_names_its_draft_is_checked_in_the_same_way():
    members = {"name": {"type": "string", "pattern": "^(a+)+$"}, "next": {"$ref": "#"}}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": members}
    assert violation({"next": {"name": "a" * 99 + "!"}}, schema) is None
    assert violation({"next": {"name": 1}}, schema) == "$.next.name is not of type string"


@pytest.mark.parametrize("value", [1, list(range(200_000))], ids=["small", "large"])
def test_unions_that_multiply_are_given_up_quickly(value):
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = {"$defs": levels | {"40": {"type": "null"}}, "$ref": "#/$defs/0"}
    start = time.process_time()
    assert violation(value, schema) is None
    assert time.process_time() - start < 5


def test_a_long_list_or_a_deep_part_hides_nothing_after_it():
    value, deep = [], {"type": "null"}
    for _ in range(3000):
        value, deep = [value], {"items": deep}
    schema = {"properties": {"deep": deep, "long": {"items": {}}, "n": {"type": "integer"}}}
    arguments = {"deep": value, "long": [0] * 30_000, "n": value}
    assert violation(arguments, schema).startswith("$.n is not ")


def test_a_remote_reference_is_not_fetched(tmp_path):
    (tmp_path / "never.json").write_text("false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for reference in (f"{url}/a.json", "a.json", (tmp_path / "never.json").as_uri()):
            assert violation(1, {"$id": f"{url}/", "$schema": url, "$ref": reference}) is None
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("row", "schema", "problem"),
    [
        ({"n": "secret"}, {"properties": {"n": {"type": "integer"}}}, ".n is not of type integer"),
        ({"n": "secret"}, {"properties": {"n": False}}, ".n is not allowed"),
        ({"secret": 1}, {"additionalProperties": False}, ".* is not allowed"),
        ({"secret": 1}, {"additionalProperties": {"maximum": 0}}, ".* breaks maximum"),
        ({"a": "secret"}, {"required": ["a", "b"]}, ".b is missing"),
        ("secret", {"enum": ["a"]}, " is not an allowed value"),
        ("secret", {"const": "a"}, " is not an allowed value"),
        ("secret", {"anyOf": [{"maxLength": 1}]}, " fits no alternative"),
        ("secret", {"oneOf": [{"maxLength": 1}]}, " fits no alternative"),
        ("secret", {"oneOf": [{}, {"minLength": 1}]}, " fits more than one alternative"),
    ],
)
def test_it_names_the_place_and_quotes_nothing(row, schema, problem):
    found = violation({"rows": [row]}, {"properties": {"rows": {"items": schema}}})
    assert found == f"$.rows[0]{problem}"


def test_the_libraries_are_imported_only_when_needed(tmp_path):
    (tmp_path / "spec.toml").write_text("format = 1")
    code = (
        "import sys, trueact.cli; trueact.instrument(spec='spec.toml', guard=True);"
        "print(sys.modules.keys() & {'jsonschema', 'referencing', 'tomlkit'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"set()\n"
