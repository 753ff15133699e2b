"""What a call costs, against each peer in the same run.

`python -m benchmarks.overhead ROW` measures one row. Calls are made inside a run with no id, with
no tracer provider and logging left unconfigured. The postcondition takes `current().key` and says
that it holds. A round fails unless the tool ran as often as it should and every result came back.

- SQLite: both libraries have their default, durable settings, in one folder under `build/`.
  agent-once has a verifier, which it does not call after a success. Trueact syncs its claim and not
  its note that the call finished. That saves a sync, but Trueact spends more CPU on holds,
  watching, the postcondition and indexes. An async call also makes two trips to a worker thread.
- The ledger's two writes alone: what a first call would cost if the engine cost nothing.
- Disk syncs: `fsync` and `fdatasync` as `strace` sees them, checkpoints included. Without `strace`
  the row is left out.
- Replay: the run's latest call is repeated. That is one SQL statement and no write, so the ratio is
  one of CPU time. Repeating an earlier call also asks the postcondition.
- Redis: one Valkey server on loopback that syncs every write. Powertools sends two `SET`s. Trueact
  sends two scripts, which compare versions, check the eviction policy and update indexes.
  Powertools has no async form, so async round trips are set against the peer's sync call.
- Round trips: counted on warm connections by a TCP proxy, each time that the client speaks after
  the server. Timed rows bypass the proxy.
- `kind="read"`: tenacity has three attempts and jittered back-off. Trueact takes the path of a
  write without the ledger, and lists the call in its run.
- 64 callers: one process, and one run for each caller. Trueact's writes share commits, so its limit
  is CPU time under the GIL. agent-once's limit is its syncs.
- A watched request: a POST of a small JSON body to an aiohttp server in another process, on a warm
  loopback connection, timed inside the tool. The quickest client shows the cost most.
- A large ledger: copies of a real record with their own ids, conversations and expiries, spread
  over six days. Each ledger has its own process, and the file is in the system's cache.
- Import: fresh interpreters with compiled bytecode. The dependencies are wrapt,
  `opentelemetry.sdk.trace`, pydantic's `BaseModel` and structlog. Trueact loads structlog and the
  SDK only for a program that uses them, which then pays for them as well.
- Where the time goes: samples of the calling thread's wall time. A file's share includes the
  libraries that it calls and its waits for the disk, a server or a lock.
"""


def report(quick: bool) -> str:
    # Imported here, because the child processes that are measured load this package too.
    from benchmarks.overhead import masking, rows, tables

    results = [result for name in rows.ROWS for result in rows.measure(name, quick)]
    parts = tables.chart(results, quick), tables.table(results), *tables.profiles(results)
    return "\n\n".join([*parts, masking.report(quick)])
