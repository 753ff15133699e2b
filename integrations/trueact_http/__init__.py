"""Hooks on the HTTP clients that model SDKs use. `trueact.instrument()` applies them."""
