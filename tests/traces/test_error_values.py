import contextlib
import dataclasses

import httpx
import pydantic
import pytest

from trueact import InDoubt, verified


def test_a_tool_returns_a_failed_response_that_has_not_been_read(spans):
    response = httpx.Response(500, content=iter([b"timed out"]))

    @verified(failed=lambda result: result.is_error)
    def charge(order: str) -> httpx.Response:
        return response

    assert charge("A") is response
    assert response.read() == b"timed out"


class Reply(pydantic.BaseModel):
    ok: bool
    error: str | None = None


@dataclasses.dataclass
class Receipt:
    success: bool
    status: int = 200
    error: object = None


@pytest.mark.parametrize(
    ("result", "outcome", "effect"),
    [
        (Reply(ok=True), "success", "applied"),
        (Receipt(success=True), "success", "applied"),
        (Receipt(success=True, status=410, error=Reply(ok=True)), "success", "applied"),
        (Reply(ok=False), "reported", "absent"),
        (Receipt(success=False), "reported", "absent"),
        (Reply(ok=False, error="read timed out"), "reported", "unknown"),
        ("Error: pay may or may not have taken effect", "reported", "unknown"),
    ],
)
def test_a_model_or_a_dataclass_may_say_that_it_failed(result, outcome, effect, run):
    with contextlib.suppress(InDoubt):
        verified(name="charge")(lambda: result)()
    assert (run.calls[0].outcome, run.calls[0].effect) == (outcome, effect)
