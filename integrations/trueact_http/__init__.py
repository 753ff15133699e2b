"""Hooks on the HTTP clients that model SDKs use. `trueact.instrument()` applies them.

PYTEST_DONT_REWRITE: `trueact run` imports this before pytest could.
"""
