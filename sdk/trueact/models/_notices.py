"""Telling a machine's error notice from a model that talks about an error.

A notice is the whole text and has a machine's form. Vocabulary alone never makes one.
"""

import re
from http import HTTPStatus

from trueact.models._reply import Problem
from trueact.models._strict_json import parse

_HEAD = 20_000  # Enough for a proxy's page to get past its styles.
_CONTEXT = 200_000
_RECENT = 4_000
_MAX_NOTICE = 600
_ERROR_KEYS = ("error", "errors", "errormessage", "fault")


def _any_case(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_PHRASES = "|".join(status.phrase for status in HTTPStatus if status >= 400)
_STATUS = (
    rf"\b(?:[45]\d\d\W{{1,3}}(?:{_PHRASES})|(?:http\S{{0,4}}|status|code|error)\W{{1,3}}[45]\d\d)\b"
)
_TIMEOUT = (
    r"time[d -]{0,2}out|deadline.{0,5}exceeded|took too long|no response"
    r"|(?:did not|didn't|failed to) (?:respond|answer|reply)|not responding|timely response"
)
_FILTER = (
    r"content.{0,12}(?:filter|polic|moderat|block)|(?:safety|usage).(?:filter|system|setting|polic)"
    r"|policy.violation"
)
_OUTAGE = (
    r"(?:internal|server|service|gateway|proxy|upstream|network|connect(?:ion)?|api).?(?:error|fail)"
    r"|bad.?gateway|unavailable|overloaded|rate.?limit|too many requests|no healthy upstream"
    r"|connection.{0,5}(?:reset|refused|closed|aborted|lost)|\beconn[a-z]|socket hang up"
    r"|(?:quota|resource|retries).{0,10}(?:exceeded|exhausted)|exceeded.{0,20}quota|at capacity"
    r"|(?:invalid|incorrect).api.key|(?:had|encountered) an.{0,12} error|error (?:has )?occurred"
)
_TROUBLE = _any_case(f"{_STATUS}|{_TIMEOUT}|{_FILTER}|{_OUTAGE}")
_PARTS = (
    "request|response|connection|server|service|gateway|upstream|proxy|backend|model|engine|api"
    "|provider|network|socket|operation|stream|read|context|inference|llm|http|endpoint|tool|call"
)
_OPENING = _any_case(
    rf"(?:(?:the|an?|this|that|your|our|is|was|has|been|currently|temporarily|unexpected|did|by"
    rf"|blocked|due|to|failed|with|{_PARTS})\W{{1,3}}){{0,7}}(?:{_TROUBLE.pattern})\w*+"
    r"(?! (?:is|are|means|of|for|on|was)\b)"
)
_MACHINE_TALK = _any_case(rf"\b(?:{_PARTS}|retry|try again|sorry about)|{_TROUBLE.pattern}|^\S*$")
_VOICE = re.compile(r"\bI\b|\?(?:\s|$)|```|\*\*|, (?:so|but)\b|\b(?:means|indicates|usually)\b")
_ALARM = r"error|exception|fail|fatal|timeout|timed.out|unavailable|filter|blocked"
_TAG = _any_case(
    rf"\[[\w .:/-]{{0,30}}(?:{_ALARM}|(?:http|status).[45]\d\d|rate.limit)[\w .:/-]{{0,80}}\](?!\()"
    r"|HTTP/[\d.]{1,3} [45]\d\d\b"
)
_LABEL = _any_case(
    r"\[[\w .:/-]{1,40}\](?!\()|[45]\d\d[ :-]{1,3}(?:gateway|request|server|service)"
    rf"|(?:[\w.]{{1,20}} )?[\w.]{{0,60}}(?:{_ALARM})\w{{0,9}}(?: code| \d{{3}})? ?[:(]"
    rf"|{_STATUS}"
)
_SHOUT = re.compile(r"\[[A-Z][A-Z\d _:-]*\]|HTTP/")
_PAGE = _any_case(r"<(?:!doctype html|html|head|body|title|h1|\?xml)\b")
_HEADING = _any_case(r"<(?:title|h1|h2|error><code)[^<>]{0,200}>([^<]{1,200})")
_FAILED_HEADING = _any_case(
    rf"{_TROUBLE.pattern}|^\s*(?:[45]\d\d|error|{_PHRASES})\s*(?:$|[:|-])|\| [45]\d\d\b"
    r"|access.?denied|attention required"
)
_TRACEBACK = re.compile(
    r"Traceback \(most recent call last\):|Exception in thread |panic: .*\n\ngoroutine "
    r"|[\w.$]{0,100}(?:Error|Exception)\b.*\n[ \t]+at \S"
)
_ENVELOPE = _any_case(
    r"(?:error|status|request|trace|http|retry)?.?"
    r"(?:errors?|status|code|type|message|msg|details?|description|id|after)"
    r"|ok|success|object|param|title|instance|reason|path|timestamp|fault"
)
_REQUESTED = _any_case(
    r"\b(?:write|give|show|generate|create|make|design|build|draft|print|output|return|respond"
    r"|reply|answer|simulate|mock|example|sample|translate|what|which)\b[^\n{}.?]{0,100}"
    r"\b(?:errors?|traceback|stack trace|log (?:line|entry)|status (?:code|line)|time-?out"
    r"|http|[45]\d\d (?:page|response)|maintenance page)\b(?!:)"
    r"|\bact as an? [^\n]{0,30}(?:terminal|interpreter|server|console)"
    r"|\bjson\b[^\n]{0,200}\berror|\bwhat\b[^\n]{0,40}\b(?:prints?|output)\b"
)


def find_notice(text: str, context: str) -> Problem | None:
    text = text.strip()[:_HEAD]
    form = _form(text)
    if form is None or text in context:
        return None
    if len(context) > _CONTEXT:
        context = f"{context[: _CONTEXT // 2]}\n{context[-_CONTEXT // 2 :]}"
    if _REQUESTED.search(context) or ((tag := _TAG.match(text)) and tag[0] in context):
        return None
    # A plain line is also how a model passes on a failure that it has just been shown.
    if form == "a plain notice" and _TROUBLE.search(context[-_RECENT:]):
        return None
    if re.search(_FILTER, text, re.IGNORECASE):
        return Problem("filtered", f"it is {form} of a content filter")
    # A page's scripts mention timeouts whatever the page is about.
    subject = " ".join(_HEADING.findall(text)) if form == "a web page's report" else text
    timeout = re.search(rf"{_TIMEOUT}|\b(?:408|504)\b", subject, re.IGNORECASE)
    return Problem("error", f"it is {form} of {'a timeout' if timeout else 'an error'}")


def _form(text: str) -> str | None:
    if _PAGE.match(text):
        failed = any(map(_FAILED_HEADING.search, _HEADING.findall(text)[:2]))
        return "a web page's report" if failed else None
    if _is_error_json(text):
        return "a JSON report"
    if _TRACEBACK.match(text):
        return "a traceback"
    if _TAG.match(text) and (_SHOUT.match(text) or _TROUBLE.search(text[:_MAX_NOTICE])):
        return "a tagged notice"
    if len(text) > _MAX_NOTICE or _VOICE.search(text):
        return None
    if _LABEL.match(text) and _TROUBLE.search(text):
        return "a plain notice"
    if re.fullmatch(r"(?:\w+ly )?\w+\W?", text):  # "Unavailable" answers many a question.
        return None
    if _OPENING.match(text) and all(map(_MACHINE_TALK.search, re.split(r"[.!]\s+", text))):
        return "a plain notice"
    return None


def _is_error_json(text: str) -> bool:
    try:
        body = parse(text.removeprefix("data:"))
    except ValueError:
        return False
    if isinstance(body, list) and len(body) == 1:
        body = body[0]
    if not isinstance(body, dict) or not all(map(_ENVELOPE.fullmatch, body)):
        return False
    said = {key.lower().replace("_", ""): value for key, value in body.items()}
    if any(isinstance(said.get(key), str | dict | list) and said[key] for key in _ERROR_KEYS):
        return True
    marks = [str(said.get(key)) for key in ("status", "statuscode", "code", "type", "object")]
    if any(re.fullmatch(r"[45]\d\d|\w*error", mark) for mark in marks):
        return len(said) > 1
    return any(
        _form(str(said.get(key))[:_MAX_NOTICE].lstrip("{[")) for key in ("message", "detail")
    )
