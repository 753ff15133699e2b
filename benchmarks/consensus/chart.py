"""How accuracy rises as decisions with a low margin go to review."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.charts import COLOURS, save

from .solvers import BEST, LEARNED_FROM, Question, accuracy, alone, decide

LINES = {
    "default": ("default", "No liars"),
    "default, liars back the weakest": ("default", "Liars back the weakest"),
    "plurality": ("plurality", "No liars"),
}
MARGINS = (0.1, 0.2, 0.3, 0.5)
FEWEST_ANSWERED = 50  # Fewer give a figure that is mostly noise.


def at_margin(results: list[tuple[bool, float]], least: float) -> tuple[float, float]:
    """The share sent to review, and the accuracy of the rest."""
    answered = [result for result in results if result[1] >= least]
    return 1 - len(answered) / len(results), accuracy(answered)


def draw(questions: list[Question]) -> Figure:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    for label, (method, liars) in LINES.items():
        results = decide(questions, method, liars)
        margins = sorted(margin for _, margin in results)[:-FEWEST_ANSWERED]
        points = [at_margin(results, least) for least in sorted(set(margins))]
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
    best = alone(questions[LEARNED_FROM:], BEST)
    axes.axhline(sum(best) / len(best), color=COLOURS[-1], ls=":", label="best solver alone")
    axes.set(xlabel="Share sent to review", ylabel="Accuracy of the rest", xlim=(-0.01, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend()
    return figure


def report(questions: list[Question]) -> str:
    results = decide(questions, "default", "No liars")
    lines = ["| Margin under | Sent to review | Accuracy of the rest |", "|--:|--:|--:|"]
    lines += ["| {} | {:.1%} | {:.1%} |".format(m, *at_margin(results, m)) for m in MARGINS]
    image = save(draw(questions), "consensus-review", "Accuracy against the share sent to review")
    return "\n".join([*lines, "", image])
