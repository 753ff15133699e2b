"""Agreement between redundant agents, of which some may be wrong or lie about their confidence."""

from trueact.consensus._agree import agree
from trueact.consensus._normalize import normalize
from trueact.consensus._record import Record
from trueact.consensus._votes import Decision, Vote

__all__ = ["Decision", "Record", "Vote", "agree", "normalize"]
