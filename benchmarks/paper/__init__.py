"""A reconstruction of the experiment in "Verified Tool Calls" (arXiv 2608.02645)."""


def report(quick: bool) -> str:
    from benchmarks.paper import figures, measure  # The tests run without matplotlib.

    return figures.render(measure.measure(20 if quick else 500), quick)
