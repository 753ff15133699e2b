from typing import Any

from trueact._hooks.patching import Patch


def _add_capability(wrapped: Any, agent: object, args: Any, kwargs: Any) -> Any:
    from trueact_pydantic_ai._capability import TrueactCapability

    # Last is innermost, so one that the user added gets each run and call first.
    return [*wrapped(*args, **kwargs), TrueactCapability()]


PATCHES = [
    Patch("pydantic_ai", "pydantic_ai.agent", "Agent._bind_run_capabilities", _add_capability)
]
