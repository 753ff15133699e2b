"""A refund on Celery workers with late acknowledgement, where a worker dies just after the write.

    pip install celery ".[redis]"
    valkey-server --bind 127.0.0.1 --appendonly yes --appendfsync always &
    python examples/celery_refunds.py           # the redelivered task leaves 1 refund
    python examples/celery_refunds.py --blind   # it leaves 2

Valkey is both the broker and the ledger; for another address, set VALKEY_URL. The bank is a file
with a line for each refund, at BANK_FILE.
"""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from celery import Celery

import trueact
from trueact import Applied, InDoubt, LedgerError, current, verified

VALKEY_URL = os.environ.get("VALKEY_URL", "redis://127.0.0.1:6379")
BANK_FILE = Path(os.environ.get("BANK_FILE", "refunds.jsonl"))

# A short lease, so that the example is quick: the next worker waits for the dead one's to lapse.
trueact.configure(ledger=VALKEY_URL, lease=3)

app = Celery("refunds", broker=VALKEY_URL, backend=VALKEY_URL)
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True)


def find_refund(order: str) -> Applied | bool:
    for made in refunds_of(order):
        if made["reference"] == current().key:
            return Applied(made["receipt"])
    return False


@verified(postcondition=find_refund, settle=2)
def refund(order: str, amount: int) -> str:
    return send_refund(order, amount, reference=current().key)


# Both errors are safe to retry, since a repeat verifies before it sends.
@app.task(name="refund", bind=True, autoretry_for=(InDoubt, LedgerError), retry_backoff=True)
def refund_task(task, order: str, amount: int) -> str:
    # A task keeps its id when it is redelivered or retried, so that resumes the same run.
    with trueact.run(task.request.id):
        return refund(order, amount)


@app.task(name="refund_blindly", bind=True)
def blind_refund_task(task, order: str, amount: int) -> str:
    return send_refund(order, amount, reference=task.request.id)


def send_refund(order: str, amount: int, reference: str) -> str:
    receipt = f"receipt-{uuid.uuid4().hex[:8]}"
    made = {"order": order, "amount": amount, "reference": reference, "receipt": receipt}
    with BANK_FILE.open("a") as bank:
        bank.write(json.dumps(made) + "\n")
    if len(refunds_of(order)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)  # The worst moment: done, and not acknowledged.
    return receipt


def refunds_of(order: str) -> list[dict]:
    lines = BANK_FILE.read_text().splitlines() if BANK_FILE.exists() else []
    return [made for made in map(json.loads, lines) if made["order"] == order]


def main() -> None:
    task = blind_refund_task if "--blind" in sys.argv else refund_task
    order = f"order-{uuid.uuid4().hex[:8]}"
    result = task.delay(order, 25)
    with subprocess.Popen([sys.executable, __file__, "--worker"]) as workers:
        try:
            receipt = result.get(timeout=120)
        finally:
            workers.terminate()
    print(f"1 task left {len(refunds_of(order))} refund(s) in {BANK_FILE} and returned {receipt}")


if __name__ == "__main__":
    if "--worker" in sys.argv:
        app.worker_main(["--quiet", "worker", "--concurrency=2", "--without-mingle"])
    else:
        main()
