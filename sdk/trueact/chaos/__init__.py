"""Faults on purpose: `TRUEACT_CHAOS`, or `with trueact.chaos.inject(spec) as chaos:`."""

from trueact.chaos._engine import Chaos, inject

__all__ = ["Chaos", "inject"]
