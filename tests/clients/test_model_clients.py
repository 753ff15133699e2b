"""The errors of anthropic and google-genai, and those that arrive inside a stream."""

import functools
import json
import time

import anthropic
import openai
import pytest
from google import genai

from tests.clients.peers import Refusing, reply
from tests.clients.senders import TLS
from tests.clients.verdicts import MAYBE, REJECTED, RETRY, judge, raised, verdict
from trueact import _failures

ASK = {"model": "m", "max_tokens": 9, "messages": [], "stream": True}


def with_openai(url):
    http = openai.DefaultHttpxClient(verify=TLS)
    with openai.OpenAI(api_key="k", base_url=url, max_retries=0, http_client=http) as client:
        list(client.chat.completions.create(**ASK))


def with_anthropic(url, retries=0):
    options = {"max_retries": retries, "http_client": anthropic.DefaultHttpxClient(verify=TLS)}
    with anthropic.Anthropic(api_key="k", base_url=url, **options) as client:
        list(client.messages.create(**ASK))


def with_gemini(url):
    tls = {"client_args": {"verify": TLS}, "async_client_args": {"verify": TLS, "ssl": TLS}}
    with genai.Client(api_key="k", http_options={"base_url": url, **tls}) as client:
        list(client.models.generate_content_stream(model="m", contents="Hello."))


@pytest.mark.parametrize("send", [with_anthropic, with_gemini])
class TestEach:
    def test_verdicts(self, serve, send):
        steps = [reply(400), reply(429), reply(529), "close"]
        assert [judge(send, serve(step).url) for step in steps] == [REJECTED, RETRY, MAYBE, MAYBE]
        assert judge(send, serve(kind=Refusing).url) == RETRY

    def test_retry_after(self, serve, send):
        peer = serve(reply(429, {"Retry-After": "7"}))
        assert _failures.retry_after(raised(send, peer.url)) == 7


def test_a_rejection_after_a_hidden_retry(serve, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    peer = serve(reply(503), reply(400))
    assert (judge(functools.partial(with_anthropic, retries=1), peer.url), peer.received) == (
        MAYBE,
        2,
    )


@pytest.mark.parametrize("send", [with_openai, with_anthropic, with_gemini])
def test_an_error_inside_a_stream(serve, send):
    error = json.dumps({"error": {"type": "rate_limit_error", "code": 429, "message": "Busy."}})
    name = "event: error\n" if send is with_anthropic else ""
    assert judge(send, serve(reply(200, body=f"{name}data: {error}\n\n")).url) == MAYBE


def test_an_error_of_geminis_that_holds_no_response():
    assert verdict(genai.errors.ServerError(503, {})) == MAYBE
