"""Recovering from a tool's error by rules that have been tested."""
