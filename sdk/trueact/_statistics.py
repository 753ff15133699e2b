"""Confidence intervals, all at 95%, and pass^k."""

from math import comb, hypot, sqrt
from statistics import NormalDist

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def wilson(hits: int, total: int) -> Interval:
    """The score interval for a rate. Unlike the usual one, it holds for few runs and at 0 or 1."""
    if not total:
        return 0.0, 1.0
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    return 0.0 if hits == 0 else centre - reach, 1.0 if hits == total else centre + reach


def newcombe(hits: int, total: int, other_hits: int, other_total: int) -> Interval:
    """The interval for one rate minus another, from their two Wilson intervals."""
    rate, other = hits / total, other_hits / other_total
    low, high = wilson(hits, total)
    other_low, other_high = wilson(other_hits, other_total)
    return (
        rate - other - hypot(rate - low, other_high - other),
        rate - other + hypot(high - rate, other - other_low),
    )


def pass_k(passes: int, total: int, k: int) -> float:
    """The unbiased estimate of the chance that `k` runs all pass. It needs `k` runs or more."""
    return comb(passes, k) / comb(total, k)
