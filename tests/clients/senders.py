"""One write through each real HTTP client, with its retries off unless `retries` says otherwise."""

import asyncio
import functools
import json
import ssl
import urllib.request

import aiohttp
import botocore.config
import botocore.session
import github
import httpx
import httpx2
import openai
import requests
import stripe
import urllib3

PATIENT = 30
TLS = ssl.create_default_context()  # Loading the system's certificates for each call is slow.
_AWS = botocore.session.Session()


def with_urllib(url, timeout=PATIENT):
    with urllib.request.urlopen(url, b"{}", timeout, context=TLS) as response:
        return json.loads(response.read())


def with_requests(url, timeout=PATIENT, retries=0, method="POST"):
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        response = session.request(method, url, json={}, timeout=timeout)
    response.raise_for_status()
    return response.json()


def with_urllib3(url, timeout=PATIENT, retries=False, method="POST", tls=TLS):
    with urllib3.PoolManager(ssl_context=tls) as pool:
        return pool.request(method, url, json={}, timeout=timeout, retries=retries).json()


def with_httpx(url, timeout=PATIENT, library=httpx, follow=False):
    with library.Client(verify=TLS, timeout=timeout, follow_redirects=follow) as client:
        return client.post(url, json={}).raise_for_status().json()


def with_async_httpx(url, timeout=PATIENT, library=httpx, follow=False):
    async def send():
        options = {"verify": TLS, "timeout": timeout, "follow_redirects": follow}
        async with library.AsyncClient(**options) as client:
            return (await client.post(url, json={})).raise_for_status().json()

    return asyncio.run(send())


def with_aiohttp(url, timeout=PATIENT, method="POST", **limits):
    async def send():
        connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
        limit = aiohttp.ClientTimeout(**limits or {"sock_connect": timeout, "sock_read": timeout})
        async with (
            aiohttp.ClientSession(connector=connector, timeout=limit) as session,
            session.request(method, url, json={}) as response,
        ):
            response.raise_for_status()
            return await response.json()

    return asyncio.run(send())


def with_openai(url, timeout=PATIENT, retries=0):
    http = openai.DefaultHttpxClient(verify=TLS)
    options = {"timeout": timeout, "max_retries": retries, "http_client": http}
    with openai.OpenAI(api_key="dummy", base_url=url, **options) as client:
        return client.post("/batches", body={}, cast_to=object)


def with_stripe(url, timeout=PATIENT, retries=0):
    client = stripe.StripeClient(
        "sk_test_dummy",
        base_addresses={"api": url},
        max_network_retries=retries,
        http_client=stripe.RequestsClient(timeout=timeout),
    )
    return client.v1.refunds.create({"charge": "ch_1"})


def with_botocore(url, timeout=PATIENT, retries=0):
    config = botocore.config.Config(
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"mode": "standard", "total_max_attempts": retries + 1},
    )
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = _AWS.create_client("sesv2", "us-east-1", endpoint_url=url, config=config, **keys)
    return client.send_email(Content={"Raw": {"Data": b"hello"}})


def with_github(url, timeout=PATIENT, retries=0):
    retry = github.GithubRetry(total=retries) if retries else None
    pauses = {"seconds_between_requests": None, "seconds_between_writes": None}
    # It takes whole seconds only.
    options = {"timeout": max(1, int(timeout)), "retry": retry, "lazy": True, **pauses}
    with github.Github(base_url=url, **options) as client:
        return client.get_repo("a/b").create_issue("title")


SENDERS = {
    "urllib": with_urllib,
    "requests": with_requests,
    "urllib3": with_urllib3,
    "httpx": with_httpx,
    "httpx-async": with_async_httpx,
    "httpx2": functools.partial(with_httpx, library=httpx2),
    "httpx2-async": functools.partial(with_async_httpx, library=httpx2),
    "aiohttp": with_aiohttp,
    "openai": with_openai,
    "stripe": with_stripe,
    "botocore": with_botocore,
    "github": with_github,
}
