"""The rows of the table, with their targets."""

import asyncio
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.overhead import arms, counting, imports, large, timing, wire
from benchmarks.overhead.arms import Arm
from benchmarks.overhead.timing import Result, interleave
from tests.support import servers
from trueact._decorator.configure import restored

Results = Iterator[Result]


@dataclass
class Bench:
    quick: bool
    folder: Path
    stack: contextlib.ExitStack
    loop: asyncio.Runner | None

    @property
    def rounds(self) -> int:
        return 7 if self.quick else 15

    def on_sqlite(self, is_rich: bool = False) -> tuple[Arm, Arm]:
        return (
            arms.ours(f"sqlite:///{self.folder}/trueact.db", self.loop, is_rich),
            arms.agent_once(f"{self.folder}/once.db", self.stack, self.loop, is_rich),
        )

    def compare(
        self,
        what: str,
        peer: str,
        pair: tuple[Arm, Arm],
        work: Callable[[Arm], float],
        target: float | None,
        unit: str = "µs",
        rounds: int | None = None,
        **options: Any,
    ) -> Result:
        ours, theirs = (partial(work, arm) for arm in pair)
        figures = interleave(ours, theirs, rounds or self.rounds)
        what += ", async" if self.loop else ""
        result = Result(what, peer, unit, *figures, target, **options)
        if result.is_missed:
            result.profile = timing.profile(ours, 0.5 if self.quick else 2)
        return result


def _first(bench: Bench) -> Results:
    pair = bench.on_sqlite()
    # Long enough that every round pays for its share of checkpoints.
    yield bench.compare("First call on SQLite", "agent-once", pair, lambda a: a.first(1000), 0.7)


def _rich(bench: Bench) -> Results:
    what, pair = "First call with lists and dicts", bench.on_sqlite(is_rich=True)
    yield bench.compare(what, "agent-once", pair, lambda arm: arm.first(500), None)


def _ledger_alone(bench: Bench) -> Results:
    pair = arms.our_ledger_alone(f"sqlite:///{bench.folder}/trueact.db"), bench.on_sqlite()[1]
    what = "The ledger's two writes alone"
    yield bench.compare(what, "agent-once's whole call", pair, lambda a: a.first(1000), None)


def _replay(bench: Bench) -> Results:
    yield bench.compare("Replay", "agent-once", bench.on_sqlite(), lambda a: a.replay(200), 1)


def _read(bench: Bench) -> Results:
    pair = arms.our_read(bench.loop), arms.tenacity(bench.loop)
    yield bench.compare('`kind="read"`', "tenacity", pair, lambda arm: arm.first(500), 1)


def _concurrent(bench: Bench) -> Results:
    yield bench.compare(
        f"64 {'tasks' if bench.loop else 'threads'} on SQLite",
        "agent-once",
        bench.on_sqlite(),
        lambda arm: 1 / arm.first(10, callers=64),
        target=2,
        unit="calls/s",
        rounds=bench.rounds // 3,
        at_least=True,
    )


def _syncs(bench: Bench) -> Results:
    if not shutil.which("strace"):
        print("Disk syncs are left out: counting them needs strace.", file=sys.stderr)
        return
    calls = 100 if bench.quick else 1000
    set_up = "import contextlib\nfrom benchmarks.overhead import arms\narm = arms.{}\narm.first(1)"
    ours, theirs = (
        [counting.syncs(set_up.format(arm), f"arm.first({calls})") / calls]
        for arm in (
            f"ours({f'sqlite:///{bench.folder}/trueact.db'!r})",
            f"agent_once({f'{bench.folder}/once.db'!r}, contextlib.ExitStack())",
        )
    )
    yield Result("Disk syncs a call on SQLite", "agent-once", "", ours, theirs, None)


def _redis(bench: Bench) -> Results:
    server = bench.stack.enter_context(servers.valkey())
    pair = arms.ours(server.url), arms.powertools(server.url, bench.stack)
    yield bench.compare("First call on Redis", "Powertools", pair, lambda arm: arm.first(100), 1)
    yield from _trips(bench, server, "Redis", "Powertools", arms.powertools)


def _postgres(bench: Bench) -> Results:
    server = bench.stack.enter_context(servers.postgres())
    yield from _trips(bench, server, "PostgreSQL", "agent-once", arms.agent_once)


def _trips(bench: Bench, server: Any, store: str, peer: str, wrap: Callable[..., Arm]) -> Results:
    proxy = bench.stack.enter_context(counting.Proxy(server.port))
    url = server.url.replace(f":{server.port}", f":{proxy.port}")
    theirs = wrap(url, bench.stack)

    def count(arm: Arm) -> float:
        return proxy.trips(lambda: arm.first(20)) / 20

    for flavour, loop in (("", None), (", async", bench.stack.enter_context(asyncio.Runner()))):
        figures = interleave(partial(count, arms.ours(url, loop)), partial(count, theirs), 7)
        yield Result(
            f"Round trips a call on {store}{flavour}", peer, "", *figures, 2, is_count=True
        )


def _large(bench: Bench) -> Results:
    few = 2_000 if bench.quick else 100_000
    processes = []
    for records in (10 * few, few):
        large.fill(path := bench.folder / f"{records}.db", records)
        processes.append(bench.stack.enter_context(large.process(path)))

    def both(rounds: int, *job: Any) -> list[list[float]]:
        ours, theirs = (lambda each=each: each.submit(*job).result() for each in processes)
        return interleave(ours, theirs, rounds)

    what, peer = f"with {10 * few:,} records", f"{few:,} records"
    call = Result(f"First call {what}", peer, "µs", *both(bench.rounds, large.first, 150), 1.3)
    yield Result(f"Resident memory {what}", peer, "MB", *both(1, large.resident_megabytes), 1.05)
    if call.is_missed:
        call.profile = processes[0].submit(large.profile, 2).result()
    yield call


def _wire(bench: Bench) -> Results:
    url = bench.stack.enter_context(wire.server())
    for client in wire.CLIENTS:
        pair = wire.arms(client, url, bench.stack)
        # Many short rounds, so that both sides meet the same load on the machine.
        figures = interleave(*pair, 20 * bench.rounds)
        yield Result(f"A watched request with {client}", "`watch=False`", "µs", *figures, 1.05)


def _import(bench: Bench) -> Results:
    theirs = partial(imports.seconds, imports.DEPENDENCIES, bench.folder)
    # The second row shows what the first would hide if work were only put off.
    first_call = (
        "import trueact\n@trueact.verified(postcondition=lambda: True)\ndef tool(): ...\n"
        "trueact.configure(ledger='memory://')\nwith trueact.run(): tool()"
    )
    for what, code, target in (
        ("`import trueact`", "import trueact", 1.2),
        ("Import, decorate and call once", first_call, None),
    ):
        ours = partial(imports.seconds, code, bench.folder)
        figures = interleave(ours, theirs, bench.rounds // 2)
        result = Result(what, "importing its dependencies", "ms", *figures, target)
        if result.is_missed:
            result.profile = imports.profile(code, bench.folder)
        yield result


ROWS = {
    "first": _first,
    "first-async": _first,
    "rich": _rich,
    "ledger": _ledger_alone,
    "syncs": _syncs,
    "replay": _replay,
    "replay-async": _replay,
    "redis": _redis,
    "postgres": _postgres,
    "read": _read,
    "read-async": _read,
    "threads": _concurrent,
    "tasks": _concurrent,
    "wire": _wire,
    "large": _large,
    "import": _import,
}


def measure(name: str, quick: bool) -> list[Result]:
    print(f"  {name}", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
        build = Path(__file__).parents[2] / "build"
        build.mkdir(exist_ok=True)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=build)))
        loop = stack.enter_context(asyncio.Runner()) if name.endswith(("async", "tasks")) else None
        with restored():
            return list(ROWS[name](Bench(quick, folder, stack, loop)))
