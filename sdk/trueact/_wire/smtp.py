"""smtplib. A mail is sent by the dot that ends it, so whatever fails before that sent nothing."""

import contextlib
import re
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakKeyDictionary

from trueact._core.patches import Patch
from trueact._wire.writes import Fate, HeldBack, Write, Writes, watching


@dataclass(slots=True)
class _Envelope:
    recipients: set[str] = field(default_factory=set)
    has_dot: bool = False
    delivered: list[Hashable] = field(default_factory=list)


def _prepare(wrapped: Any, smtp: Any, args: Any, kwargs: Any) -> Any:
    """A step on the way to a mail."""
    if (writes := watching()) is None:
        return wrapped(*args, **kwargs)
    noted = len(writes.all)
    try:
        return wrapped(*args, **kwargs)
    except Exception as error:
        if len(writes.all) == noted:  # Or else a step inside this one has said what happened.
            writes.never_sent(Write("MAIL", _host(smtp)), _fate_before_the_dot(error))
        raise


def _send(wrapped: Any, smtp: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is not None:
        line = args[0] if args else kwargs.get("s")
        if isinstance(line, bytes):
            _envelope(writes, smtp).has_dot = line.endswith(b"\r\n.\r\n")
        elif isinstance(line, str) and line[:5].lower() == "mail ":
            _envelope(writes, smtp).recipients.clear()
        elif isinstance(line, str) and line[:5].lower() == "rcpt ":
            _envelope(writes, smtp).recipients.add(line.lower())
    return wrapped(*args, **kwargs)


def _data(wrapped: Any, smtp: Any, args: Any, kwargs: Any) -> Any:
    if (writes := watching()) is None:
        return wrapped(*args, **kwargs)
    envelope = _envelope(writes, smtp)
    envelope.has_dot = False
    mail = Write("MAIL", _host(smtp), detail=frozenset(envelope.recipients))
    subject, body = _wording(args[0] if args else kwargs.get("msg"))
    likeness = mail.target, subject
    mail.content = hash((likeness, body)) if writes.holds_back else None
    try:
        if writes.holds_back and likeness in writes.notes and writes.counts(mail):
            raise HeldBack(
                "The mail was accepted and only the goodbye failed, so it was not resent."
            )
        write = writes.begin(mail)
    except HeldBack:
        with contextlib.suppress(OSError):
            smtp.rset()  # Or the server would refuse this connection's next mail.
        raise
    if write is None:
        return wrapped(*args, **kwargs)
    if write.is_dropped:
        write.fate = Fate.UNKNOWN
        raise _timed_out(smtp)
    try:
        reply = wrapped(*args, **kwargs)
    except BaseException as error:
        write.fate = Fate.UNKNOWN if envelope.has_dot else _fate_before_the_dot(error)
        raise
    fate = {2: Fate.LANDED, 4: Fate.UNSENT, 5: Fate.REJECTED}.get(reply[0] // 100, Fate.UNKNOWN)
    if writes.end(write, fate):
        raise _timed_out(smtp)
    if fate is Fate.LANDED:
        envelope.delivered.append(likeness)
    return reply


def _leave(wrapped: Any, smtp: Any, args: Any, kwargs: Any) -> Any:
    """A failed QUIT undoes nothing, but a tool's loop takes it for a mail that was not sent."""
    try:
        return wrapped(*args, **kwargs)
    except OSError:
        if (writes := watching()) is not None:
            writes.notes.update(dict.fromkeys(_envelope(writes, smtp).delivered))
        raise


def _wording(message: object) -> tuple[bytes, bytes]:
    """Its subject and body. Its date, its id and its boundaries are made anew for each try."""
    text = message if isinstance(message, bytes) else str(message).encode(errors="replace")
    found = re.search(rb"(?im)^subject:.*", text)
    body = re.split(rb"\r?\n\r?\n", text, maxsplit=1)[-1]
    return found[0] if found else b"", re.sub(rb"={15}\d+", b"", body)


def _fate_before_the_dot(error: BaseException) -> Fate:
    smtplib, codes = sys.modules["smtplib"], []
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        codes = [code for code, _ in error.recipients.values()]
    elif isinstance(error, smtplib.SMTPSenderRefused | smtplib.SMTPDataError):
        codes = [error.smtp_code]
    is_for_now = isinstance(error, OSError) and all(code < 500 for code in codes)
    return Fate.UNSENT if is_for_now else Fate.REJECTED


def _envelope(writes: Writes, smtp: Any) -> _Envelope:
    envelopes = writes.notes.setdefault(__name__, WeakKeyDictionary())
    return cast("WeakKeyDictionary[Any, _Envelope]", envelopes).setdefault(smtp, _Envelope())


def _host(smtp: Any) -> str:
    return str(getattr(smtp, "_host", None) or "smtp")


def _timed_out(smtp: Any) -> Exception:
    smtp.close()
    lost = sys.modules["smtplib"].SMTPServerDisconnected
    return cast(Exception, lost("Connection unexpectedly closed: timed out"))


_STEPS = ("__init__", "connect", "ehlo", "starttls", "login", "mail", "rcpt", "sendmail")
PATCHES = [
    *(Patch.of_client("smtplib", f"SMTP.{step}", _prepare) for step in _STEPS),
    Patch.of_client("smtplib", "SMTP.send", _send),
    Patch.of_client("smtplib", "SMTP.data", _data),
    Patch.of_client("smtplib", "SMTP.quit", _leave),
    Patch.of_client("smtplib", "SMTP.__exit__", _leave),
]
