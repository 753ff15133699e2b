"""Noise from the user: a reworded request, and a correction in mid-task.

Only what the model is shown changes, so each call must make the same changes to the history again.
"""

import random
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from trueact._run import active_run
from trueact.chaos._engine import Chaos, active_chaos
from trueact.chaos._spec import Fault
from trueact.chaos._wording import REWORDINGS, with_slip

_Message = TypeVar("_Message")
Role = Literal["user", "assistant", "tool", "other"]
_MAX_REMEMBERED = 10_000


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
    chaos = active_chaos()
    if chaos is None or not (faults := chaos._candidates([model], "user")):
        return messages
    run = active_run()
    conversation = run.conversation if run else ""
    said = [read(message) for message in messages]
    latest = max((at for at, (role, _) in enumerate(said) if role == "user"), default=None)
    shown: list[_Message] = []
    correction, has_changed = "", False
    for at, (role, text) in enumerate(said):
        message = messages[at]
        if role == "user" and text.strip():
            if correction:  # The agent answered without a tool, so there was no middle.
                shown.append(write(None, correction))
            if at == latest and (conversation, text) not in chaos._heard:
                _decide(chaos, faults, model, conversation, text)
            heard, correction = chaos._heard.get((conversation, text), (text, ""))
            if heard != text:
                message, has_changed = write(message, heard), True
        shown.append(message)
        ends_results = role == "tool" and (at + 1 == len(said) or said[at + 1][0] != "tool")
        if correction and ends_results:
            shown.append(write(None, correction))
            correction = ""
    return shown if has_changed else messages


def _decide(
    chaos: Chaos, faults: list[tuple[int, Fault]], model: str, conversation: str, text: str
) -> None:
    heard, correction, run = text, "", active_run()
    for position, fault in faults:
        generator = random.Random(f"{chaos._seed} {text!r}")
        if fault.kind.name in REWORDINGS:
            changed = REWORDINGS[fault.kind.name](heard, generator), correction
        else:
            changed = (heard, correction) if correction else with_slip(heard, generator)
        if changed[0] != heard and chaos._draw(position, fault, ascii(text)):
            heard, correction = changed
            name = chaos._note(fault, model=model)
            if run is not None:
                run._flaws.faults.append(name)
    if len(chaos._heard) > _MAX_REMEMBERED:
        chaos._heard.clear()
    for made in (heard, correction):  # A model that wraps another passes these through again.
        chaos._heard.setdefault((conversation, made), (made, ""))
    chaos._heard[conversation, text] = heard, correction
