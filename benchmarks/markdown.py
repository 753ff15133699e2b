"""Tables for the docs."""

from collections.abc import Container, Iterable, Sequence


def table(
    header: Sequence[str], rows: Iterable[Iterable[object]], right: Container[int] = ()
) -> str:
    """`right` has the places of the columns to align on the right."""
    head, *lines = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    rule = "".join("--:|" if place in right else "---|" for place in range(len(header)))
    return "\n".join([head, f"|{rule}", *lines])
