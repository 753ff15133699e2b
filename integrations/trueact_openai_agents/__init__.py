"""Trueact for the OpenAI Agents SDK. `trueact.instrument()` turns it on.

PYTEST_DONT_REWRITE: `trueact run` imports this before pytest could.
"""
