import itertools

import pytest


def covering(indirect=(), **axes):
    """Parametrise over every combination of the axes but the last, whose values take turns."""
    *crossed, last = map(list, axes.values())
    rows = [
        (*(value for _, value in row), last[sum(place for place, _ in row) % len(last)])
        for row in itertools.product(*map(enumerate, crossed))
    ]
    assert all(any(row[-1] is value for row in rows) for value in last)
    return pytest.mark.parametrize(tuple(axes), rows, indirect=indirect)
