"""The results as Markdown and as a chart."""

from statistics import median, quantiles

from benchmarks import markdown
from benchmarks.overhead.timing import Result

_PER_SECOND = {"µs": 1e6, "ms": 1e3}


def table(results: list[Result]) -> str:
    rows = []
    for each in results:
        low, middle, high = _quartiles(each)
        ratio = f"{middle:.2f}" + (f" ({low:.2f} to {high:.2f})" if low != high else "")
        target = verdict = ""
        if each.target is not None:
            bound = f"{'≥' if each.at_least else '≤'} {each.target:g}"
            target = f"{'count' if each.is_count else 'ratio'} {bound}"
            verdict = "**missed**" if each.is_missed else "met"
        ours, theirs = (_figure(figures, each.unit) for figures in (each.ours, each.theirs))
        rows.append((each.what, ours, f"{each.peer}: {theirs}", ratio, target, verdict))
    header = "What", "Trueact", "Against", "Ratio (quartiles)", "Target", ""
    return markdown.table(header, rows, right=(1, 3))


def profiles(results: list[Result]) -> list[str]:
    rows = []
    for each in results:
        if largest := sorted(each.profile.items(), key=lambda item: -item[1])[:6]:
            shares = ", ".join(f"{share:.0%} {place}" for place, share in largest if share >= 0.01)
            rows.append((each.what, shares))
    return [markdown.table(("Missed", "Where most of Trueact's time goes"), rows)] if rows else []


def chart(results: list[Result], quick: bool) -> str:
    from matplotlib.figure import Figure

    from benchmarks import charts

    shown = [each for each in results if each.target is not None and not each.is_count]
    figure = Figure(figsize=(8.5, 1.1 + 0.3 * len(shown)))
    axes = figure.subplots()
    for place, each in enumerate(shown):
        # A rate is turned into a cost, so that shorter is better on every line.
        power = -1 if each.at_least else 1
        low, middle, high = sorted(ratio**power for ratio in _quartiles(each))
        colour = charts.COLOURS[each.is_missed]
        axes.barh(place, middle, 0.6, xerr=[[middle - low], [high - middle]], color=colour)
        (mark,) = axes.plot(each.target**power, place, "D", color="black", markerfacecolor="white")
    labels = [f"{each.what.replace('`', '')} / {each.peer}" for each in shown]
    axes.set_yticks(range(len(shown)), labels)
    axes.invert_yaxis()
    axes.axvline(1, color=charts.COLOURS[-1], linewidth=0.8, zorder=0)
    axes.set_xlabel("Cost as a ratio; shorter is better")
    figure.legend([mark], ["target"], loc="outside upper right")
    return charts.save(figure, "overhead", "Each cost as a ratio, beside its target", quick)


def _quartiles(result: Result) -> list[float]:
    ratios = result.ratios
    return quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3


def _figure(figures: list[float], unit: str) -> str:
    value = median(figures) * _PER_SECOND.get(unit, 1)
    return f"{value:,.{0 if value >= 100 else 1}f} {unit}" if unit else f"{value:.2f}"
