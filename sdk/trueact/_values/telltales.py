"""How a secret is recognised: by its name, or by its shape in a text.

Every pattern here takes linear time. What is found is left out of a call's id, so a change here
needs a former name in `_engine/former.py`.
"""

import base64
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

Span = tuple[int, int]

# How each shape, and the last word of each name, begins. `str.find` is far faster than a pattern.
_SHAPE_STARTS = """sk- sk_ rk_ gh github_pat_ whsec_ xox akia aiza eyj bearer basic begin accountkey
    hooks.slack discord"""
_LABEL_STARTS = """pass secret credential cookie key code token authorization num no cv pin otp pw
    ssn jwt mnemonic phrase answer value string hash confirm"""
# Text in lower case with none of these holds no name or shape below. Most text has none.
_SIGNS = """pass pw pin phrase secret security ssn sms token otp jwt credential cookie cvv cvc card
    authorization key backup verification recovery 2fa mfa twofa two_fa mnemonic sk- sk_
    rk_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ whsec_ xox akia aiza eyj bearer basic
    one_time onetime hooks""".split()  # noqa: SIM905
SHORT_TEXT = 200  # Up to here, the pattern is the faster.
SIGNS = re.compile("|".join(_SIGNS).replace("pin", "pin(?!g)") + "|:/.*@")
# These match a name's words, joined by "_".
_SECRET = re.compile(
    r"""(?: (?: pass_?(?:word|phrase|code) | passwd | secret | credential | cookie
              | (?:api|access|private|secret|signing|encryption|master|auth)_?key
              | (?:otp|(?:^|_|m|two)fa|sms|verification|security|recovery|backup|one_time)_?code )s?
          | token | authorization | card_?number | card_(?:num|no) | cv[cv]
          | (?:^|_)(?: pin(?:_code|_?number)? | [th]?otp | pwd? | ssn | jwt | mnemonic
                     | (?:db|smtp|ftp|mail|proxy|admin|user)_?pass )
          | social_security(?:_number|_no)? | (?:seed|recovery)_phrase | security_answer
          | secret_binary | private_key_data
          | secret_(?:answer|value|string) | password_(?:hash|confirm|confirmation) )$""",
    re.VERBOSE,
)
_GRANTS_NOTHING = re.compile(
    r"""(?: next | prev | previous | page | paging | pagination | continuation | cursor | sync
          | delta | forward | backward | sequence | idempotency | idempotence | deduplication
          | (?:^|_)(?:version|lock|creation) | ^change
          | client_?request | cancellation | (?:^|_)(?:per|max|[be]os|pad|stop) )_?token$""",
    re.VERBOSE,
)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BLANK = re.compile(r"(?i)\s*|\d{0,6}[*•x][*•x -]{2,}\d{0,4}|[\[<]?(?:redacted|masked|hidden)[]>]?")
_TRADED = re.compile(r"(?:(?:from|to|base|quote|buy|sell|input|output)_)?token")
_COIN = re.compile(r"[A-Z]{3,5}|0x[0-9a-fA-F]{40}")
_PIN = re.compile(r"[A-Za-z0-9]{3,12}")
# Vault's and Braintree's tokens of that name are secrets, and have a dot or are long.
_AWS_TOKEN_NAMES, _AWS_TOKEN = ("ClientToken", "clientToken"), re.compile(r"[\w-]{1,64}")
_PAYMENT = re.compile(r"[A-Z0-9]{1,6}|(?:iauth|ch|pi)_\w+")  # An authorization's id.
_CHECK_RESULT = re.compile(r"[A-Za-z_ -]+")
_FOLDER = re.compile(r"[/~]|[A-Z]:\\")
_PAGE = re.compile(r"(?:^|_)(?:page|pages|paging|pagination|cursor|next|has_more|is_truncated)$")
_ADDRESS, _POSTAL_CODES = frozenset({"city", "district"}), frozenset({"pin_code", "pinCode"})
_LISTS = frozenset({"items", "results", "records", "rows", "entries"})

_LABEL = re.compile(
    r"""(?: pass(?:word|wd|phrase|code)? | secret | credential | cookie | key | code | token
          | authorization | number | num | no | cv[cv] | pin | otp | pwd? | ssn | jwt | mnemonic
          | phrase | answer | value | string | hash | confirm(?:ation)? )s?\d?
        (?= (\\{0,7}["']?\ ?[:=]\ {0,9}+ | \ is\b:?\ ? | \ | >) )""",
    re.VERBOSE,
)
_NAME_BEFORE = re.compile(r"(?:[\w-]++ ){0,2}[\w-]++")  # For text that is read backwards.
_ESCAPE = re.compile(r"\\[ntr]")
_VALUE = re.compile(
    r"""b?" (?P<double> (?:[^"\\\n]|\\.)*+ )
      | b?' (?P<single> (?:[^'\\\n]|\\.)*+ )
      | (?P<slashes>\\{1,7})" (?P<escaped> (?:(?!(?P=slashes)").)*+ )
      | (?P<digits> \d{3,4} (?:\ \d{2,6}){2,4} )\b
      | (?i: (?:bearer|basic|token)\ )?
        (?P<bare> [^\s"'{\[<\\,;&] [^\s,;&"'}\\<]*+ )""",
    re.VERBOSE,
)
_MORE_COOKIES = re.compile(r"""(?:; ?[\w.-]++=[^\s;"'\\]*+)*+""")
_ELEMENT = re.compile(r"(?P<element>[^<\n]*+)")
_PLACEHOLDER = re.compile(r"\$\{.*|\$[A-Z_]+|\{+\w*\}+|%s|<\w+>")
_NO_VALUE = re.compile(
    r"""(?i) null | none | true | false | undefined | string | bytes | [a-z]+(?:ed|ing) | \W+
      | (?:in)?(?:valid|correct|active) | wrong | empty | done | reset | sent | unset | okay | weak
      | optional | unknown | success | error | timeout | below | above | still | also | never
      | shown | hidden | visible | written | given | taken | gone | lost | only | just | always
      | (?:self|this|os)\..* | [a-z_][a-z_.]*[(\[].*""",
    re.VERBOSE,
)
_TWO_WORDS = re.compile(r"[A-Za-z][a-z]{1,9} [a-z]{1,15}\b(?![:=])")
_ARN = re.compile(r":\d{12}:secret$")
_ACTION = re.compile(
    r"(?:^| )(?:(?:get|set|change|update|create|check|verify|send|rotate|revoke|issue|delete)_\w+"
    r"|reset_(?:password|pin))$"
)
_AFTER_SCHEME = re.compile(r'(?<=\w):/(?:/)?+((?:(?!://)[^\s"<>\\])*+)')
# What follows the colon may be a port.
_USER = re.compile(r"[^/:?#,;'\[]*+:(?!\d{1,5}(?:[/?#,;|)']|$))")
_SHAPES = re.compile(
    r"""(?<![\w-]) (?:
          (?P<key> (?:sk-|[sr]k_|gh[pousr]_|github_pat_|whsec_|xox[a-z]-|AKIA|AIza) [\w-]{16,}+ )
        | (?P<jwt> eyJ[\w-]++ \. [\w-]++ \. [\w.-]*+ )
        | AccountKey= (?P<azure> [A-Za-z0-9+/]{40,}+=* )
        | (?:hooks\.slack\.com/services/\w++|discord(?:app)?\.com/api/webhooks)/\w++/
          (?P<webhook> [\w-]{16,}+ )
        | (?i:bearer)\ (?P<bearer> [\w.~+/=-]{8,}+ )
        | (?i:basic)\ (?P<basic> [A-Za-z0-9+/]{8,}+=* ) )
      | BEGIN\ [A-Z ]{0,20}PRIVATE\ KEY----- (?P<pem> (?:[^-]|-(?!--))++ )""",
    re.VERBOSE,
)
_NO_WORDS = re.compile(r"[A-Za-z][^\W_]{0,20}\d|[A-Z]{16}|[a-z][A-Z]|-\d{9}")


@functools.lru_cache(maxsize=4096)
def _words(ending: str) -> str:
    return "_".join(_WORDS.findall(ending)).lower()


@functools.lru_cache(maxsize=4096)
def _is_secret(ending: str) -> bool:
    words = _words(ending)
    return _SECRET.search(words) is not None and _GRANTS_NOTHING.search(words) is None


def last_word(name: object) -> str:
    return _words(name[-64:]).rpartition("_")[2] if isinstance(name, str) else ""


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and _is_secret(name[-64:])


def is_blank(text: str) -> bool:
    """Empty, or masked already."""
    return len(text) < 100 and _BLANK.fullmatch(text) is not None


def is_secret_field(name: Any, value: object) -> bool:
    """Whether the name says that this is a secret, and the value does not say otherwise."""
    if not is_secret_name(name) or value is None or isinstance(value, bool | float):
        return False
    last = last_word(name)
    if isinstance(value, int):
        if last.startswith("cookie") or value.bit_length() > 64:
            return not last.startswith(("cookie", "pin"))
        value = str(value)
    if not isinstance(value, str):  # Such as a pin on a map, or a payment's authorization.
        return not (last in ("pin", "authorization") and isinstance(value, Mapping))
    if last == "pin":
        return _PIN.fullmatch(value) is not None and not is_blank(value)
    if last == "pwd" and _FOLDER.match(value):
        return False
    if name in _AWS_TOKEN_NAMES and _AWS_TOKEN.fullmatch(value):  # An idempotency key.
        return False
    if last == "authorization" and _PAYMENT.fullmatch(value):
        return False
    if last in ("cvv", "cvc") and _CHECK_RESULT.fullmatch(value):
        return False
    is_a_coin = _COIN.fullmatch(value) and _TRADED.fullmatch(_words(name[-64:]))
    return not (is_a_coin or is_blank(value))


def secret_fields(fields: Mapping[Any, object], owner: object) -> set[Any]:
    """The names of those that are secrets. `owner` is the name of the whole."""
    found = {name for name, value in fields.items() if is_secret_field(name, value)}
    if "token" in found and ("logprob" in fields or _is_a_page(fields, owner)):
        found.remove("token")
    if found and not _ADDRESS.isdisjoint(fields):
        found -= {n for n in _POSTAL_CODES & found if re.fullmatch(r"\d{6}", str(fields[n]))}
    for value, labels in (("value", ("name", "key")), ("Value", ("Name", "Key"))):
        if value in fields and any(is_secret_field(fields.get(n), fields[value]) for n in labels):
            found.add(value)
    return found


def _is_a_page(fields: Mapping[Any, object], owner: object) -> bool:
    names = [_words(name[-64:]) for name in (owner, *fields) if isinstance(name, str)]
    # A login may say where to go `next`.
    is_paged = any(_PAGE.search(name) for name in names if name != "next" or name == owner)
    return is_paged or any(isinstance(fields[name], list) for name in _LISTS if name in fields)


def has_signs(text: str) -> bool:
    lower = text.lower()
    if len(text) < SHORT_TEXT:
        return SIGNS.search(lower) is not None
    return ("@" in text and ":/" in text) or any(map(lower.__contains__, _SIGNS))


def spans_in(text: str) -> Iterator[Span]:
    """Where `text` shows a secret, in no order."""
    if not has_signs(text):
        return
    lower = text.encode("ascii", "replace").lower().decode()  # This keeps every place.
    for start, end in (*_labelled(text, lower), *_in_urls(text), *_shaped(text, lower)):
        if not (is_blank(found := text[start:end]) or _PLACEHOLDER.fullmatch(found)):
            yield start, end


def _places(words: str, text: str) -> list[int]:
    places = []
    for word in words.split():
        at = -1
        while (at := text.find(word, at + 1)) >= 0:
            places.append(at)
    return sorted(places)


def _labelled(text: str, lower: str) -> Iterator[Span]:
    """As in `"pin": "1234"`, `pin=1234`, `--pin 1234`, `<pin>1234</pin>` and "my PIN is 1234"."""
    at = 0
    for place in _places(_LABEL_STARTS, lower):
        if place < at or (label := _LABEL.match(lower, place)) is None:
            continue
        at, joint = label.end(), label[1]
        before = _ESCAPE.sub("\n", text[max(0, at - 48) : at])
        words = _NAME_BEFORE.match(before[::-1])
        name = words[0][::-1] if words else ""
        own = name.rpartition(" ")[2]
        if not is_secret_name(name) or (joint == " " and not own.startswith("--")):
            continue
        if (value := (_ELEMENT if joint == ">" else _VALUE).match(text, label.end(1))) is None:
            continue
        part = value.lastgroup or ""
        start, at = value.span(part)
        if part == "element" and not text.startswith("</", at):
            at = start if len(value[part]) < 1000 else at  # So that little is read twice.
            continue
        found = value[part].rstrip(".)") if part == "bare" else value[part]
        if part == "bare" and (_is_prose(name, joint, found) or _runs_on(text, name, joint, start)):
            continue
        if joint == ":" and own == "secret" and _ARN.search(before):
            continue
        if is_secret_field(own if is_secret_name(own) else name, found):
            has_more = part == "bare" and last_word(name) == "cookie"
            more = _MORE_COOKIES.match(text, at) if has_more else None
            at = more.end() if more else at
            yield start, at if more else start + len(found)


def _is_prose(name: str, joint: str, value: str) -> bool:
    """As in "Invalid token: expired", "the PIN is wrong" and "reset_password: 12 calls"."""
    if joint == "=":
        return value.lower() in ("null", "none", "true", "false") or "(" in value[:40]
    is_short = len(value) < (3 if last_word(name) in ("cvv", "cvc", "code") else 4)
    if is_short or _NO_VALUE.fullmatch(value) or (joint[0] == ":" and _ACTION.search(name)):
        return True
    is_a_word = value.isalpha() and value[1:].islower()
    return is_a_word and joint.startswith(" is") and not last_word(name).startswith("pass")


def _runs_on(text: str, name: str, joint: str, start: int) -> bool:
    """As in "Refresh token: handle expiry". A password may be a word, and a token is not."""
    is_made = last_word(name) in ("token", "cookie", "key", "authorization", "jwt")
    return is_made and joint != "=" and _TWO_WORDS.match(text, start) is not None


def _in_urls(text: str) -> Iterator[Span]:
    """A URL that was taken for a path has lost a slash."""
    for url in _AFTER_SCHEME.finditer(text) if "@" in text else ():
        if user := _USER.match(text, *url.span(1)):
            start, end = user.end(), url.end()
            first = text.find("@", start, end)
            if first > start:  # It may have an "@" or a "/" that should have been encoded.
                path = text.find("/", first, end)
                host = text[first : end if path < 0 else path]
                yield start, first + re.split("[,;'?]", host, maxsplit=1)[0].rfind("@")


def _shaped(text: str, lower: str) -> Iterator[Span]:
    at = 0
    for place in _places(_SHAPE_STARTS, lower):
        if place < at or (match := _SHAPES.match(text, place)) is None:
            continue
        at, kind = match.end(), match.lastgroup or ""
        found = match[kind].rstrip(".")
        if kind == "basic":
            is_secret = len(found) % 4 == 0 and _is_a_login(found)
        else:
            is_secret = kind in ("jwt", "pem", "webhook") or _NO_WORDS.search(found) is not None
        if is_secret:
            yield match.start(kind), match.start(kind) + len(found)


def _is_a_login(encoded: str) -> bool:
    try:
        return ":" in base64.b64decode(encoded).decode()
    except ValueError:
        return False
