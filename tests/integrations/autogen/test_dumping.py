"""AutoGen saves a function as its source, without the decorator. Nothing is instrumented here."""

import functools
import importlib

import pytest
from autogen_core.code_executor import with_requirements
from autogen_core.tools import FunctionTool, StaticWorkbench

import trueact


def send(to: str) -> str:
    return to


@trueact.verified
def pay_dumped(to: str) -> str:
    return to


WRAPPED = [pay_dumped, functools.cache(pay_dumped), with_requirements()(pay_dumped)]


@pytest.mark.parametrize("function", WRAPPED[:2])
def test_a_verified_function_is_not_dumped(function):
    with pytest.raises(trueact.ConfigError, match="pay_dumped cannot be dumped"):
        StaticWorkbench([FunctionTool(function, "Pay.")]).dump_component()


@pytest.mark.parametrize("function", WRAPPED)
@pytest.mark.parametrize(
    "module", ["autogen_core.code_executor._func_with_reqs", "autogen_ext.code_executors._common"]
)
def test_nor_written_out_for_a_code_executor(module, function):
    with pytest.raises(trueact.ConfigError, match="pay_dumped cannot be dumped"):
        importlib.import_module(module).build_python_functions_file([function])


def test_any_other_is():
    assert "def send" in FunctionTool(send, "Send.").dump_component().config["source_code"]
