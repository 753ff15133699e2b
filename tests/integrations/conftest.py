import ssl

import pytest


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch):
    """No server here speaks TLS, and each new client would load every root certificate."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_, **__: None)
