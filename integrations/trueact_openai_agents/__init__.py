"""Trueact for the OpenAI Agents SDK. `trueact.instrument()` turns it on."""
