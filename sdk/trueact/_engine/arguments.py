"""One call's arguments: bound to the signature, frozen on entry, compared and stored."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Collection, Mapping
from inspect import BoundArguments, Parameter
from types import MappingProxyType
from typing import Any

from trueact._core.errors import ConfigError
from trueact._engine.tool import SCALARS, Callback, Tool
from trueact._values.codec import (
    Unencodable,
    decode,
    encode,
    encode_or_none,
    fields_of,
    is_plain_json,
    is_secret,
    is_written_as,
    withheld,
)
from trueact._values.digest import LeftOut, canonical, digest, to_json
from trueact._values.secrets import MASK, Spellings, holds_secret, repeats, secrets_in, spellings_of
from trueact._values.telltales import SHORT_TEXT, SIGNS, has_signs, is_secret_field

_OWN_FORMS = (str, bool, type(None))  # Each is its own canonical form.
_NONE: Mapping[str, Any] = MappingProxyType({})


class Arguments:
    _found_secrets: dict[str, list[str]] | None = None
    _is_frozen = False
    _known: Spellings | None = None
    _private: Collection[str] = ()  # The arguments that hold a secret, or repeat one.
    _with_secrets: frozenset[str] = frozenset()  # Those whose forms are without one.
    may_nest = False  # Whether there may be names that the signature does not show.
    has_left_out = False  # Whether `forms` lacks a secret, or some field's default.
    named: Collection[str] | None = None  # Those that the caller gave, if a schema has the rest.
    salt = ""  # The ledger's, for a business key that holds a short secret.
    other_secrets: Collection[str] = ()  # Those of the call that this one undoes.
    held_back: Mapping[str, str] = _NONE  # Encoded values, by stand-in.

    def __init__(
        self, tool: Tool, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._tool, self._call = tool, (len(args), kwargs)
        self.defaults: Mapping[str, Any] = tool.optional
        self._is_bound = is_bound = instance is not None
        self.values = values = _by_name(tool, (instance, *args) if is_bound else args, kwargs)
        first = tool.names[0] if tool.names else None
        is_unbound = first in ("self", "cls") and not isinstance(values[first], SCALARS)
        receiver = first if is_bound or is_unbound else None
        self.receiver = instance if is_bound else values.get(receiver or "")
        # Without what a framework injects, or an ignored object: likely a handle to the world.
        self._data = values
        if receiver or tool.injected or tool.key.ignore:
            self._data = {
                name: value
                for name, value in values.items()
                if name != receiver
                and name not in tool.injected
                and (name not in tool.key.ignore or _is_simple(value))
            }
        # Any other call could not encode a stream, and so is refused.
        self.may_hold_streams = (bool(tool.key.ignore) or tool.policy.kind == "read") and any(
            type(value) not in SCALARS for value in values.values()
        )
        self._frozen: dict[str, Any] = {}
        self._plain: dict[str, str] = {}  # The lists and dicts that are plain JSON, encoded.
        self.stored: dict[str, str] = {}
        self.forms: dict[str, Any] = {}  # Canonical forms of the arguments that make the identity.
        self.secret_forms: dict[tuple[str, str], Any] = {}  # By argument and field.

    def freeze(self) -> None:
        """Take identity and a snapshot, or say which argument cannot be encoded."""
        if self._is_frozen:
            return
        tool, self._is_frozen = self._tool, True
        encoded = {name: encode_or_none(value) for name, value in self._data.items()}
        if private := self._secrets(encoded).keys():
            known = self._known = spellings_of(self.secret_texts())
            self._private = {
                n for n, v in self._data.items() if n in private or repeats(v, known, n)
            }
        for name, value in self._data.items():
            if name not in tool.key.ignore:
                self._identify(name, value, encoded[name])
        for name, text in encoded.items():
            if text is not None and name not in self._private and name not in self._with_secrets:
                self.stored[name] = text
        for callback in tool.callbacks if tool.takes_any_name else ():
            callback.check(self.values)

    def storable(self, value: object, name: str = "") -> str | None:
        """`value` encoded for the ledger, unless it cannot be, or it holds or repeats a secret."""
        text = encode_or_none(value)
        if text is None or ((name or _has_signs(text)) and holds_secret(value, name)):
            return None
        if self._found_secrets == {} and not self.other_secrets:
            return text
        return None if repeats(value, spellings_of(self.secret_texts())) else text

    def stand_in(self, value: object) -> str:
        """`value` encoded. If it holds a secret, a mark for it that only this caller can read."""
        text = encode(value)
        if self.storable(value) is not None:
            return text
        mark = withheld()
        self.held_back = {mark: text}
        return mark

    def may_have_secret_key(self) -> bool:
        """Whether the business key is made from a secret, or from an argument that holds one."""
        self.freeze()
        tool, inputs = self._tool, self._key_inputs()
        if self._with_secrets and tool.key_function and tool.key_function.takes_all:
            return True
        return not (tool.secret_names.isdisjoint(inputs) and self._with_secrets.isdisjoint(inputs))

    def secret_texts(self) -> list[str]:
        return [text for texts in (*self._secrets().values(), self.other_secrets) for text in texts]

    def given(self) -> dict[str, Any]:
        """The arguments for display."""
        is_hidden = self._is_declared_secret
        return {n: MASK if is_hidden(n, value) else value for n, value in self._data.items()}

    def outline(self) -> str:
        """A fingerprint that never fails, for calls that the ledger does not see."""
        forms = {}
        for name, value in self._data.items():
            with contextlib.suppress(Unencodable):
                forms[name] = canonical(value)
        return digest(forms)

    def without_defaults(self) -> dict[str, Any]:
        """The forms to compare, so that a new optional parameter changes no identity."""
        if not self.defaults:
            return self.forms
        return {name: form for name, form in self.forms.items() if not self._is_default(name, form)}

    def spelt_out(self) -> dict[str, Any]:
        """The forms of those that the caller gave, defaults or not."""
        count, named = self._call
        given = {*self._tool.by_position[: count + self._is_bound], *named}
        omitted = self.defaults.keys() - (given if self.named is None else self.named)
        return {name: form for name, form in self.forms.items() if name not in omitted}

    def as_in_format_1(self) -> dict[str, Any]:
        """With secrets, fields' defaults and a schema's defaults."""
        forms = {}
        for name in [*self.forms, *(name for name, _ in self.secret_forms)]:
            form = self._form(name, self.values[name], None)
            if self.named is not None or not self._is_default(name, form, is_whole=True):
                forms[name] = form
        return forms

    def business_key(self, as_in_format_1: bool = False) -> Any:
        tool = self._tool
        left_out = None if as_in_format_1 else LeftOut(takes_secrets=False)
        if tool.key_function is None:
            key = {name: self.forms.get(name) for name in tool.key_names}
            # A secret that is part of a business key is what tells its calls apart.
            for name in key.keys() & (self._identified() if as_in_format_1 else self._with_secrets):
                key[name] = self._form(name, self.values[name], left_out)
            parts = list(key.values())
        else:
            coerced = self.snapshot()
            coerced |= {name: self._coerce(name, coerced[name]) for name in self._identified()}
            try:
                key = canonical(self.bind(tool.key_function, coerced)(), left_out)
            except Unencodable as error:
                raise ConfigError(
                    f"The key function of {tool.label} must return plain data, but {error}."
                ) from None
            parts = [key]
        self.has_left_out |= left_out is not None and left_out.is_any
        if all(part is None or part == "" for part in parts):
            raise ConfigError(
                f"The business key of this call to {tool.label} is empty, so unrelated calls would"
                " be taken for one. Nothing was sent. Pass a value for"
                f" {', '.join(tool.key_names) or 'what the key function reads'}."
            )
        if self.salt and not as_in_format_1 and self._is_a_secret(key):
            self.has_left_out = True
            return {"salted": digest(self.salt, key)}
        return key

    def snapshot(self, stored: dict[str, str] | None = None) -> dict[str, Any]:
        """The arguments as they were on entry, or as `stored` by an earlier caller."""
        values = dict(self.values)
        for name, frozen in self._frozen.items():
            plain = self._plain.get(name)
            values[name] = json.loads(plain) if plain else copy.deepcopy(frozen)
        for name, text in stored.items() if stored and stored is not self.stored else ():
            if name in values and text != self.stored.get(name):
                values[name] = decode(text, self._tool.annotations.get(name))
        return values

    def were_changed(self) -> bool:
        """Whether the caller or an attempt has modified an argument in place since entry."""
        if not self._frozen:
            return False
        try:
            pairs = [(self.values[name], frozen) for name, frozen in self._frozen.items()]
            return any(now != then and canonical(now) != canonical(then) for now, then in pairs)
        except Unencodable:
            return True

    def bind(self, callback: Callback, values: dict[str, Any]) -> Callable[[], Any]:
        """A call of `callback` with those of `values` that it takes."""
        named = dict(values) if callback.takes_all else {}
        positional = []
        for parameter in callback.parameters:
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                named.pop(parameter.name, None)
                positional.append(values.get(parameter.name, parameter.default))
            elif parameter.name in values:
                named[parameter.name] = values[parameter.name]
        return functools.partial(callback.function, *positional, **named)

    def rebind(self, function: Callable[..., Any], values: dict[str, Any]) -> Callable[[], Any]:
        """A call of `function`, the tool as its caller saw it, with `values` for arguments."""
        values, arguments = dict(values), {}
        for name, parameter in self._tool.signature.parameters.items():
            arguments[name] = (
                values if parameter.kind is Parameter.VAR_KEYWORD else values.pop(name)
            )
        bound = BoundArguments(self._tool.signature, arguments)
        return functools.partial(function, *bound.args[self._is_bound :], **bound.kwargs)

    def _identified(self) -> set[str]:
        return {*self.forms, *self._with_secrets}

    def _key_inputs(self) -> Collection[str]:
        function = self._tool.key_function
        return self._tool.key_names if function is None else [p.name for p in function.parameters]

    def _is_a_secret(self, key: object) -> bool:
        """Calls with one key must agree on this, whatever else they are given."""
        tool, inputs = self._tool, self._key_inputs()
        if not tool.secret_names.isdisjoint(inputs):
            return True
        if tool.key_function is None:
            names = self._with_secrets.intersection(inputs)
            return any(holds_secret(self._coerce(n, self.values[n]), n) for n in names)
        # A shorter one may be there by chance, in one call and not in its repeat.
        return repeats(key, spellings_of(each for each in self.secret_texts() if len(each) > 8))

    def _secrets(self, encoded: Mapping[str, str | None] = _NONE) -> dict[str, list[str]]:
        """An argument's encoded text shows far sooner than a walk that it has none."""
        if self._found_secrets is not None:
            return self._found_secrets
        tool, secrets = self._tool, {}
        for name, value in self._data.items():
            kind, may_be_named = type(value), name in tool.secret_names or tool.takes_any_name
            text = value if kind is str else "" if kind in SCALARS else encoded.get(name)
            is_plain = text is not None and not (text and _has_signs(text))
            is_declared = self._is_declared_secret(name, value)
            if is_plain and not (may_be_named or is_declared):
                continue
            texts = list(secrets_in(value, is_declared, name))
            if texts or is_declared or is_secret_field(name, value):
                secrets[name] = texts
        self._found_secrets = secrets
        return secrets

    def _is_declared_secret(self, name: str, value: object) -> bool:
        if name in self._tool.policy.secrets:
            return value is not None
        # A plain text for a `SecretStr`.
        is_coerced = type(value) is str and str not in self._tool.plain_types.get(name, SCALARS)
        return is_coerced and is_secret(self._coerce(name, value))

    def _identify(self, name: str, value: Any, text: str | None) -> None:
        is_json = type(value) in (list, dict) and text is not None and is_plain_json(text)
        if text and is_json and (same := json.loads(text)) == value:  # NaN is not.
            self._plain[name], self._frozen[name] = text, same
        may_hide = name in self._private or self._tool.takes_any_name or type(value) not in SCALARS
        try:
            if may_hide:
                self._identify_without_secrets(name, value)
            else:
                self.forms[name] = self._form(name, value, None)
        except Unencodable as error:
            parameter = self._tool.signature.parameters.get(name)
            if parameter is not None and value is parameter.default:
                return
            raise ConfigError(
                f"The argument {name!r} of {self._tool.label} cannot be encoded: {error}. Nothing"
                f" was sent. Pass plain data, or leave it out with key=Key(ignore={name!r})."
            ) from None
        if not (isinstance(value, SCALARS) or name in self._plain):
            with contextlib.suppress(Exception):
                self._frozen[name] = copy.deepcopy(value)

    def _identify_without_secrets(self, name: str, value: Any) -> None:
        self.may_nest |= type(value) not in SCALARS or self._tool.takes_any_name
        left_out = self._left_out(name)
        if not left_out.takes(name, value, self._is_declared_secret(name, value)):
            self.forms[name] = self._form(name, value, left_out)
        self.has_left_out |= left_out.is_any
        if left_out.secrets:
            self._with_secrets |= {name}
        if left_out.secrets and not self._is_default(name, canonical(value), is_whole=True):
            self.secret_forms |= {(name, part): form for part, form in left_out.secrets.items()}

    def _left_out(self, name: str) -> LeftOut:
        return LeftOut(known=self._known if name in self._private else None)

    def _form(self, name: str, value: Any, left_out: LeftOut | None) -> Any:
        kind = type(value)
        is_plain = kind in self._tool.plain_types.get(name, SCALARS)
        if is_plain and (kind in _OWN_FORMS or (kind is int and value.bit_length() < 64)):
            return value if left_out is None else left_out.rest_of(value)
        text = self._plain.get(name) if value is self.values[name] else None
        if text and is_written_as(typed := self._coerce(name, value), text):
            return canonical(typed, left_out, is_weighed=True)
        form = canonical(value)  # First, since coercion would use up an iterator.
        if is_plain:
            return form
        with contextlib.suppress(Unencodable):
            typed = self._coerce(name, value)
            coerced = form if typed is value else canonical(typed, is_weighed=True)
            # A dataclass's default may be fresh each time, as an id or a timestamp is.
            if coerced == form or coerced == canonical(self._coerce(name, value)):
                form, value = coerced, typed
        return form if left_out is None else canonical(value, left_out, is_weighed=True)

    def _coerce(self, name: str, value: Any) -> Any:
        if (adapter := self._tool.adapter(name)) is not None:
            with contextlib.suppress(Exception):
                # Dropping unknown keys would make different calls look the same.
                return adapter.validate_python(value, extra="forbid")
        return value

    def _is_default(self, name: str, form: Any, is_whole: bool = False) -> bool:
        default = self.defaults.get(name, Parameter.empty)
        if default is Parameter.empty or default is self.values[name]:
            return default is not Parameter.empty
        try:
            is_plain = is_whole or (type(default) in SCALARS and name not in self._private)
            usual = self._form(name, default, None if is_plain else self._left_out(name))
            return to_json(form) == to_json(usual)
        except Unencodable:
            return False


def _by_name(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument, defaults included, in the order of the signature."""
    if tool.is_plain:  # `Signature.bind` is slow, so it is kept for the rest, and for errors.
        given = dict(zip(tool.by_position, args, strict=False)) | kwargs
        values = tool.defaults | given
        is_each_known = len(values) == len(tool.defaults)
        is_each_used = len(given) == len(args) + len(kwargs)
        if is_each_known and is_each_used and tool.required <= given.keys():
            return values
    try:
        bound = tool.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{tool.label}() {error}") from None
    bound.apply_defaults()
    values = dict(bound.arguments)
    if tool.takes_any_name:
        values |= values.pop(next(reversed(tool.signature.parameters)))
    return values


def _has_signs(text: str) -> object:
    """Every call asks this, mostly of short texts."""
    return SIGNS.search(text.lower()) if len(text) < SHORT_TEXT else has_signs(text)


def _is_simple(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, SCALARS) for item in value)
    return not isinstance(value, dict | set) and fields_of(value) is None
