"""Finding the traces in files and folders, whatever their format."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from trueact.traces._importer import BadRecord, Importer
from trueact.traces._model import Trace
from trueact.traces._records import Complain, records
from trueact.traces._spans import Spans

_IMPORTERS: tuple[Callable[[], Importer], ...] = (Spans,)
_ENDINGS = (".json", ".jsonl", ".ndjson")


def read_traces(
    paths: Iterable[str | os.PathLike[str]], on_problem: Callable[[str], None]
) -> Iterator[Trace]:
    """`on_problem` gets one line, such as "spans.jsonl:7: is not JSON", and reading goes on."""
    for path in (file for given in paths for file in _files(Path(given), on_problem)):

        def complain(line: int | None, problem: str, path: Path = path) -> None:
            on_problem(f"{path}: {problem}" if line is None else f"{path}:{line}: {problem}")

        for index, trace in enumerate(_traces(path, complain)):
            yield replace(trace, source=str(path), index=index)


def _files(path: Path, on_problem: Callable[[str], None]) -> list[Path]:
    if not os.path.isdir(path):
        return [path]

    def unreadable(error: OSError) -> None:
        on_problem(f"{error.filename}: cannot be read: {error.strerror}")

    found = sorted(
        file
        for folder, _, names in os.walk(path, onerror=unreadable)
        for name in names
        if name.lower().removesuffix(".gz").endswith(_ENDINGS) and not name.startswith(".")
        if os.path.isfile(file := Path(folder, name))
    )
    if not found:
        on_problem(f"{path}: holds no {', '.join(_ENDINGS)} file")
    return found


def _traces(path: Path, complain: Complain) -> Iterator[Trace]:
    importers = [make() for make in _IMPORTERS]
    for line, record in records(path, complain):
        able = (each for each in importers if isinstance(record, dict) and each.recognises(record))
        try:
            if (importer := next(able, None)) is None:
                raise BadRecord("is in no format that Trueact reads")
            yield from importer.add(record)
        except BadRecord as problem:
            complain(line, str(problem))
    for importer in importers:
        yield from importer.finish()
