"""How well, and how fast, `trueact audit` finds broken rules."""
