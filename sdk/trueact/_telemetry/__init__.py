"""Spans, metrics and log events. Nothing in here may break a call."""
