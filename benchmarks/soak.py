"""Overlapping calls from real processes, while they and the ledger's server are killed.

    python -m benchmarks.soak sqlite postgres valkey     # from the repository's root
    python -m benchmarks.soak unprotected --calls 1000   # the same without Trueact

The shop is a fake service on a loopback port. It hands out the calls, never deduplicates, and
keeps the records from which effects are counted. The exit status is 1 if a promise was broken.

The workers' wall clock steps forward and back. On SQLite, each also keeps reading the ledger's
files, as an agent's grep tool would, and an operator opens and closes the ledger.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import trueact
from trueact import Applied, current, verified
from trueact._ledger.record import UNRESOLVED, State
from trueact._ledger.urls import open_ledger
from trueact._runtime.clock import Clock

WORKERS, THREADS = 8, 2
LEASE, SETTLE = 2.0, 1.0
CALLS_PER_KILL, CALLS_PER_STEP = 100, 40
LEAST_KILLS = 4
STEPS = (SETTLE, 2 * LEASE, 3600.0)  # Seconds, each way.
DRIVERS = {"postgresql": ["psycopg"], "redis": ["redis"]}
FAULTS = {"none": 92, "lost_reply": 3, "late_commit": 2, "lost_request": 2, "no_op": 1}


def ask(*request):
    with socket.create_connection(("127.0.0.1", int(os.environ["SOAK_PORT"])), 60) as shop:
        shop.sendall(json.dumps(request).encode() + b"\n")
        with shop.makefile() as replies:
            if not (reply := replies.readline()):
                raise ConnectionResetError("the shop hung up")
    return json.loads(reply)


def find_charge(order: str):
    receipt = ask("find", order, current().key)
    return Applied(receipt) if receipt else False


@verified(postcondition=find_charge, settle=SETTLE)
def charge(order: str) -> str:
    return ask("charge", order, current().key)


@verified(postcondition=find_charge, settle=SETTLE, key="order")
async def charge_by_key(order: str) -> str:
    return await asyncio.to_thread(ask, "charge", order, current().key)


def call(order):
    """Even orders are sync calls that share a run. Odd ones are async and share only their key."""
    if int(order) % 2 == 0:
        with trueact.run(order):
            return charge(order)
    with trueact.run(tenant="shop"):
        return asyncio.run(charge_by_key(order))


def keep_reading(folder):
    while True:
        for file in folder.iterdir():
            with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
                opened.read(4096)
        time.sleep(0.02)


def work(variables, protected, clock_is_off_by):
    os.environ.update(variables)
    real_time = time.time
    time.time = lambda: real_time() + clock_is_off_by.value
    Clock.now = staticmethod(time.time)
    if (path := variables["TRUEACT_LEDGER"].partition("sqlite:///")[2]) and protected:
        threading.Thread(target=keep_reading, args=[Path(path).parent], daemon=True).start()

    def take_calls():
        while job := ask("take", os.getpid()):
            number, order = job
            try:
                answer = "success", call(order) if protected else ask("charge", order, None)
            except Exception as error:
                answer = type(error).__name__, None
            ask("report", number, *answer)
            if answer[0] == "LedgerError":
                time.sleep(1)  # Or an outage would use up the calls.

    threads = [threading.Thread(target=take_calls) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@dataclass
class Call:
    order: str
    pid: int
    began: float
    ended: float | None = None
    answer: str = "killed"
    receipt: str | None = None


@dataclass
class Charge:
    key: str | None
    receipt: str
    lands_at: float


class Shop(socketserver.ThreadingTCPServer):
    request_queue_size = 256

    def __init__(self, total, rng):
        super().__init__(("127.0.0.1", 0), Request)
        self.jobs, self.rng, self.lock = plan(total, rng), rng, threading.Lock()
        self.calls, self.charges, self.faults = [], defaultdict(list), Counter()

    def take(self, pid):
        with self.lock:
            if (number := len(self.calls)) == len(self.jobs):
                return None
            self.calls.append(Call(self.jobs[number], pid, time.monotonic()))
            return number, self.jobs[number]

    def report(self, number, answer, receipt):
        found = self.calls[number]
        found.ended, found.answer, found.receipt = time.monotonic(), answer, receipt

    def charge(self, order, key):
        with self.lock:
            (fault,) = self.rng.choices(list(FAULTS), FAULTS.values())
            self.faults[fault] += 1
            receipt = f"receipt-{self.faults.total()}"
            if fault not in ("lost_request", "no_op"):
                lag = self.rng.uniform(0, SETTLE / 2) if fault == "late_commit" else 0
                self.charges[order].append(Charge(key, receipt, time.monotonic() + lag))
        time.sleep(self.rng.uniform(0, 0.04))  # Time for twins to arrive and for kills to hit.
        if fault not in ("none", "no_op"):
            raise ConnectionAbortedError
        return receipt

    def find(self, order, key):
        now = time.monotonic()
        landed = (each for each in self.charges.get(order, ()) if each.lands_at <= now)
        return next((each.receipt for each in landed if each.key == key), None)


class Request(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # A fault, or a kill.
            name, *arguments = json.loads(self.rfile.readline())
            self.wfile.write(json.dumps(getattr(self.server, name)(*arguments)).encode() + b"\n")


def plan(total, rng):
    """Each order is called by one to five callers at once, and one in four again a little later."""
    places, orders = [], itertools.count()
    while len(places) < total:
        order = next(orders)
        places += [(order, order)] * rng.randint(1, 5)
        if rng.random() < 0.25:
            places.append((order + rng.uniform(5, 100), order))
    return [str(order) for _, order in sorted(places[:total])]


@contextlib.contextmanager
def ledger_on(store):
    """The ledger's URL, and its server if it has one."""
    if store in ("postgres", "valkey"):
        from tests.support import servers

        with getattr(servers, store)() as server:
            yield server.url, server
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/ledger.db", None


def storm(shop, server, variables, protected, restarts, size, rng):
    """Keep the workers going until the calls run out. Returns when each killed one died."""
    processes = multiprocessing.get_context("forkserver")
    drivers = DRIVERS.get(variables["TRUEACT_LEDGER"].partition(":")[0], ())
    processes.set_forkserver_preload(["trueact._decorator.verified", *drivers])
    clock_is_off_by = processes.Value("d", lock=False)

    def start():
        worker = processes.Process(target=work, args=(variables, protected, clock_is_off_by))
        worker.start()
        return worker

    total, died = len(shop.jobs), {}
    kills = max(LEAST_KILLS, total // CALLS_PER_KILL)
    events = [(rng.randrange(total), "worker") for _ in range(kills)]
    events += [(rng.randrange(total), "clock") for _ in range(total // CALLS_PER_STEP)]
    offsets = itertools.cycle(offset for step in STEPS for offset in (step, -step))
    events += [(total * (n + rng.uniform(0.2, 0.8)) / restarts, "server") for n in range(restarts)]
    workers = [start() for _ in range(size)]
    try:
        for due, victim in sorted(events):
            while len(shop.calls) < due and any(worker.is_alive() for worker in workers):
                time.sleep(0.01)
            if victim == "server":
                server.kill()
                server.start()
            elif victim == "clock":
                clock_is_off_by.value = next(offsets)
                if protected and not server:
                    orders_in(variables["TRUEACT_LEDGER"], UNRESOLVED)
            else:
                worker = workers.pop(rng.randrange(size))
                worker.kill()
                worker.join()
                died[worker.pid] = time.monotonic()
                workers.append(start())
        for worker in workers:
            worker.join()
    finally:
        for worker in workers:
            worker.kill()
    return died


def orders_in(url, states):
    with contextlib.closing(open_ledger(url)) as ledger:
        return [json.loads(record.arguments["order"]) for record in ledger.scan("", states)]


def count_overlapping(calls, died):
    """The calls that ran at the same time as one for the same order in another process."""
    by_order = defaultdict(list)
    for each in calls:
        by_order[each.order].append((each.pid, each.began, each.ended or died[each.pid]))
    return sum(
        any(pid != other and began < until and since < ended for other, since, until in twins)
        for twins in by_order.values()
        for pid, began, ended in twins
    )


def soak(store, calls=10_000, restarts=5, seed=1, workers=WORKERS):
    began, rng, protected = time.monotonic(), random.Random(seed), store != "unprotected"
    with ledger_on(store) as (url, server), Shop(calls, random.Random(seed)) as shop:
        restarts = restarts if server else 0
        variables = {
            "TRUEACT_LEDGER": url,
            "TRUEACT_LEASE": str(LEASE),
            "SOAK_PORT": str(shop.server_address[1]),
        }
        threading.Thread(target=shop.serve_forever, daemon=True).start()
        try:
            died = storm(shop, server, variables, protected, restarts, workers, rng)
            if unresolved_before := orders_in(url, UNRESOLVED):
                subprocess.run(
                    [
                        sys.executable,
                        "-m",
                        "trueact",
                        "calls",
                        "verify",
                        "--app",
                        "benchmarks.soak",
                    ],
                    env=os.environ | variables,
                    cwd=Path(__file__).parents[1],
                    stdout=subprocess.DEVNULL,
                )
        finally:
            shop.shutdown()
        # One that is owed is settled, as absent, and is listed only for a person to retry.
        unresolved = orders_in(url, UNRESOLVED - {State.OWED})
        applied = orders_in(url, [State.APPLIED])
    receipts = {(order, each.receipt) for order, made in shop.charges.items() for each in made}
    successes = [(each.order, each.receipt) for each in shop.calls if each.answer == "success"]
    return {
        "store": store,
        "calls": len(shop.calls),
        "overlapping": count_overlapping(shop.calls, died),
        "orders": len(set(shop.jobs)),
        "effects": len(receipts),
        "faults": shop.faults.total() - shop.faults["none"],
        "workers killed": len(died),
        "server killed": restarts,
        "clock steps": calls // CALLS_PER_STEP,
        "answers": dict(Counter(each.answer for each in shop.calls).most_common()),
        "unresolved before verify": len(unresolved_before),
        "broken": {
            "duplicates": len(receipts) - len(shop.charges),
            "false successes": sum(success not in receipts for success in successes),
            "unresolved": len(unresolved),
            "misrecorded": len(shop.charges.keys() ^ set(applied)),
        },
        "seconds": round(time.monotonic() - began),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "stores", nargs="+", choices=["sqlite", "postgres", "valkey", "unprotected"]
    )
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=WORKERS)
    parser.add_argument("--restarts", type=int, default=5, help="of the ledger's server")
    parser.add_argument("--seed", type=int, default=1, help="of the plan; timing still varies")
    options, is_broken = parser.parse_args(), False
    for store in options.stores:
        report = soak(store, options.calls, options.restarts, options.seed, options.workers)
        print(json.dumps(report), flush=True)
        is_broken |= any(report["broken"].values())
    return is_broken


if __name__ == "__main__":
    sys.exit(main())
