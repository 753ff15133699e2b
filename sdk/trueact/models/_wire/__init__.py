"""The providers' formats."""

from trueact.models._wire._chat import Chat
from trueact.models._wire._events import parse_events
from trueact.models._wire._gemini import Gemini
from trueact.models._wire._messages import Messages
from trueact.models._wire._protocol import Format, Json
from trueact.models._wire._responses import Responses

__all__ = ["FORMATS", "Format", "Json", "parse_events"]

FORMATS: tuple[Format, ...] = (Chat(), Responses(), Messages(), Gemini())
