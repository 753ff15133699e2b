"""Noise from the user: a reworded request, and a correction in mid-task."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

_Message = TypeVar("_Message")
Role = Literal["user", "assistant", "tool", "other"]


def with_noise(
    model: str,
    messages: Sequence[_Message],
    read: Callable[[_Message], tuple[Role, str]],
    write: Callable[[_Message | None, str], _Message],
) -> Sequence[_Message]:
    """The history as the model is to see it: `messages` itself, if no fault applies.

    `read` gives a message's role and plain text. `write` copies a user's message with other text,
    or makes a new one from `None`.
    """
    return messages
