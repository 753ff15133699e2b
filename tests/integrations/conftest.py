import contextlib
import importlib
import ssl

import pytest


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch):
    """No server here speaks TLS, and each new client would load every root certificate."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_, **__: None)


def pytest_collection_finish(session):
    """The adapters import these late, since that takes seconds. Forked workers can share them."""
    for name in ("agents", "pydantic_ai.models.function", "google.adk.runners", "agent_framework"):
        if session.config.option.workers:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
