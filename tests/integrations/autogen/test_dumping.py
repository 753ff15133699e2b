"""AutoGen saves a function as its source, without the decorator."""

import functools

import pytest
from autogen_core.tools import FunctionTool, StaticWorkbench

import trueact


def send(to: str) -> str:
    return to


@trueact.verified
def pay_dumped(to: str) -> str:
    return to


@pytest.mark.parametrize("function", [pay_dumped, functools.cache(pay_dumped)])
def test_a_verified_function_is_not_dumped(instrumented, function):
    with pytest.raises(trueact.ConfigError, match="pay_dumped cannot be dumped"):
        StaticWorkbench([FunctionTool(function, "Pay.")]).dump_component()


def test_any_other_is(instrumented):
    assert "def send" in FunctionTool(send, "Send.").dump_component().config["source_code"]
