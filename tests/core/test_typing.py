"""A user's type checker sees the function's own signature."""

import os
import re
import subprocess
import sys

# The sample meets no type of these, and reading them would take much of the time.
UNREAD = [
    *("numpy", "opentelemetry", "structlog", "psycopg", "redis"),
    *("trueact.campaign", "trueact.consensus", "trueact.models", "trueact.recovery"),
    *("trueact.services", "trueact._instrument", "trueact._traces", "trueact._wire"),
]
SAMPLE = """
from datetime import timedelta
from typing import assert_type

import trueact
from trueact import Applied, Key, Policy, Retry, current, verified

def find(order: str) -> Applied | bool:
    return Applied(1) if current().key else False

@verified
def bare(order: str, *, rush: bool = False) -> int:
    return 1

@verified(postcondition=find, settle=timedelta(seconds=5), key=Key("order"), retry=Retry(5))
async def awaited(order: str) -> int:
    return 1

@verified(Policy(key=("order",), no_effect=(ValueError, trueact.unsent)), settle=1)
def shared(order: str) -> int:
    return 1

class Shop:
    @verified(kind="keyed")
    def method(self, order: str) -> int:
        return 1

    @classmethod
    @verified
    def create(cls, order: str) -> int:
        return 1

async def use() -> None:
    async with trueact.run("job"):
        assert_type(bare("a", rush=True), int)
        assert_type(await awaited("a"), int)
        assert_type(shared(order="a"), int)
        assert_type(Shop().method("a"), int)
        assert_type(Shop.create("a"), int)
    bare(1)  # wrong
    bare("a", True)  # wrong
    bare("a").upper()  # wrong
    await awaited()  # wrong
    shared(ordr="a")  # wrong
    Shop().method(1)  # wrong
    Shop.create(1)  # wrong
    verified(setle=1)  # wrong
    verified(kind="wirte")  # wrong
    Policy(settle="5s")  # wrong
    Retry(atempts=1)  # wrong
    Key(ignor="a")  # wrong
    trueact.configure(leger="memory://")  # wrong
"""


def test_strict_mypy_rejects_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    unread = ",".join(f"{package}.*" for package in UNREAD)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{unread}]\nfollow_imports = skip")
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "sample.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = set(map(int, re.findall(r"^sample\.py:(\d+): error", report, re.MULTILINE)))
    wrong = {n for n, line in enumerate(SAMPLE.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, report
