"""examples/celery_refunds.py on real Celery workers and Valkey, counted in the bank's file."""

import json

from tests.examples.scripts import run_example
from tests.support import servers


def receipts_left_by(tmp_path, *arguments):
    bank = tmp_path / "bank.jsonl"
    with servers.valkey() as valkey:
        variables = {"VALKEY_URL": valkey.url, "BANK_FILE": str(bank)}
        printed = run_example("celery_refunds.py", *arguments, **variables)
    receipts = [json.loads(line)["receipt"] for line in bank.read_text().splitlines()]
    assert f"left {len(receipts)} refund(s)" in printed
    assert printed.endswith(f"returned {receipts[-1]}\n")
    return receipts


def test_a_killed_workers_task_has_one_effect_and_returns_its_receipt(tmp_path):
    assert len(receipts_left_by(tmp_path)) == 1


def test_without_trueact_it_has_two(tmp_path):
    assert len(receipts_left_by(tmp_path, "--blind")) == 2
