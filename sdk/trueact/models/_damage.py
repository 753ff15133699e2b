"""Signs in a string that it was garbled or cut on its way."""

import re
import unicodedata
from itertools import islice

_MAX_HITS = 50
_MAX_IDENTIFIER = 128
_MAX_SCAN = 100_000  # For the one search that cannot skip ahead to a literal.

# How UTF-8's continuation bytes look when read as Latin-1 or Windows-1252.
_TAIL = f"[\x80-\xbf{bytes(range(0x80, 0xA0)).decode('cp1252', 'ignore')}]"
_SEQUENCE = (
    f"(?:[\xc2-\xdf][^\xbc-\xbe](?<={_TAIL})|[\xe0-\xef]{_TAIL}{{2}}|[\xf0-\xf4]{_TAIL}{{3}})"
)
# One sequence alone can be honest, as in German's closing quote after an eszett.
_MOJIBAKE = (
    f"(?<![A-Z]{{2}})[\xc2\xc3]{_TAIL}|\xe2[\x80-\x9f\u20ac\u201a\u201e\u2020\u0153]{_TAIL}"
    f"|\xf0[\x9f\u0178]|{_SEQUENCE}{{2}}|(?<=[a-z])[\xc4\xc5]{_TAIL}"
)
_MARKS = {
    "text in the wrong encoding": re.compile(_MOJIBAKE),
    "undecodable characters": re.compile("[\ufffd\ud800-\udfff]"),
    "look-alike letters spliced into words": re.compile("(?<=[a-z])[\u0430-\u045f](?=[a-z])"),
    # Not tabs, line and page breaks, or the escape that starts a terminal's colours.
    "control characters": re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]"),
}
_INSIDE_WORD = re.compile(
    r"(?<=[A-Za-z0-9])[^\x00-\x7f]{1,4}(?=[a-z0-9])|(?<=[A-Z0-9])[^\x00-\x7f]{1,4}(?=[A-Z](?![a-z]))"
)
# Honest text does set these between letters: degrees, marks, units, arrows, table borders, masks,
# stars, chess pieces, cards, a plane, a heart and arithmetic.
_AT_HOME = re.compile(
    "[\x80-\xff\u2100-\u21ff\u2500-\u25ff\u2605\u2606\u2654-\u2667\u2708\u2716\u2764"
    "\u2794-\u27bf\u2b00-\u2b50\u3300-\u33ff]"
)
_NAMES_AN_IDENTIFIER = re.compile(
    r"(?:^|[_-])(?i:ids?|uuid|number|ref|reference|sku|email|account)$|[a-z](?:Ids?|ID|Number)$"
)
_NAMES_A_SEARCH = re.compile(r"^q$|query|search|prefix|pattern|filter|term|keyword", re.IGNORECASE)
_PIECES = re.compile(r"[A-Z]?[a-z]{1,4}|[!-~\n]|[ \t]{2}")


def garbling(text: str, context: str) -> str | None:
    """What `text` holds that no writer meant, leaving out whatever the context holds too."""
    if len(text) == 1 and text.isascii():  # A key press or a separator.
        return None
    for name, pattern in _MARKS.items():
        found = {hit[0] for hit in islice(pattern.finditer(text), _MAX_HITS)}
        if any(piece not in context for piece in found):
            return name
    if text.isascii():
        return None
    inside = (run for run in _INSIDE_WORD.findall(text) if all(map(_is_stray, run)))
    strays = [run for run in islice(inside, _MAX_HITS) if run not in context]
    # One in a long text may be a flourish, and so may a couple of emoji anywhere.
    not_emoji = sum(max(run) <= "\uffff" for run in strays)
    spliced = not_emoji >= (1 if len(text) < 80 else 2) or len(set(strays)) > 2
    return "symbols spliced into words" if spliced or _overwrites_a_word(text, context) else None


def _is_stray(character: str) -> bool:
    return unicodedata.category(character) in ("So", "Co") and not _AT_HOME.match(character)


def _overwrites_a_word(text: str, context: str) -> bool:
    """Whether `text` is a code from the context with symbols in place of some characters."""
    symbols = {c for c in text[:_MAX_IDENTIFIER] if unicodedata.category(c) == "So"}
    kept = "".join(c for c in text[:_MAX_IDENTIFIER] if c not in symbols)
    is_code = re.fullmatch(r"[#\w.@-]{2,}", kept, re.ASCII) and re.search(r"[\d_]|[A-Z]{2}", kept)
    if not (symbols and is_code) or len(text) > _MAX_IDENTIFIER:
        return False
    if any(symbol in context for symbol in symbols) or _occurs_whole(kept, context):
        return False
    pattern = "".join(r"[#\w-]" if c in symbols else re.escape(c) for c in text)
    return re.search(rf"(?<!\w){pattern}(?!\w)", context[-_MAX_SCAN:]) is not None


def is_cut_identifier(name: str, value: str, context: str) -> bool:
    """Whether the argument `name` only begins an identifier that the model was shown."""
    if len(value) > _MAX_IDENTIFIER or not re.fullmatch(r"#?[\w.@-]+|#", value, re.ASCII):
        return False
    if _NAMES_A_SEARCH.search(name) or (value.isdigit() and len(value) < 3):
        return False
    if re.fullmatch(r"(?=\d*[a-f])[0-9a-f]{7,12}", value):  # A short commit or container hash.
        return False
    named = _NAMES_AN_IDENTIFIER.search(name)
    longer = re.finditer(_beginning(value) + r"([\w-][\w@-]{0,128})", context, re.ASCII)
    for hit in islice(longer, _MAX_HITS * 20):
        whole, lost = hit[0], hit[1]
        if named:
            # A whole leading part, as "INV17" is of "INV17_copy", may well be the identifier.
            is_part = lost[0] in "_-" and value[-1].isdigit()
            cut = not is_part and bool(re.search(r"\d|@|^[A-Z]{6}$", whole))
        else:  # Here a shorter name may be meant, unless a long number breaks off in the middle.
            is_code = re.search(r"[A-Za-z_].*\d{3}|^\d{4}-\d\d-\d\d", whole)
            cut = bool(is_code) and len(whole) >= 8 and (value[-1] + lost[0]).isdigit()
        if cut:
            return not _occurs_whole(value, context)
    return False


def _beginning(word: str) -> str:
    # The word comes first so that the search can skip ahead. JSON may leave a `\n` before it.
    word = re.escape(word)
    return rf"{word}(?:(?<!\w{word})|(?<=\\n{word}))"


def _occurs_whole(word: str, context: str) -> bool:
    # Not before a hyphen that goes on to a number, as that is one identifier.
    return re.search(_beginning(word) + r"(?![\w@]|-\d)", context, re.ASCII) is not None


def is_shorter_than_billed(text: str, tokens: int) -> bool:
    """Whether `text` stops in mid-sentence with more tokens billed than it could have taken."""
    # Some servers bill hidden reasoning as output, so bare answers and finished ones pass.
    if len(text.split(maxsplit=5)) <= 5 or not re.match(r"[\w ,(-]", text[-1]):
        return False
    if re.search(r"[.!?]\s*\Z|\d\s*\Z", text[-20:]):
        return False
    beyond_ascii = len(text.encode(errors="replace")) - len(text.encode("ascii", "ignore"))
    return tokens > 1.25 * (len(_PIECES.findall(text)) + beyond_ascii) + 12
