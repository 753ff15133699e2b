import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.backends.phoenix import phoenix
from tests.support.flavours import eventually

HERE = Path(__file__).parent
OUTCOMES = ["aborted", "reported", "silent", "success"]


@pytest.fixture(scope="module")
def backend():
    with phoenix() as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_METRICS_EXPORTER": "none",
            "TRUEACT_LEDGER": "memory://",
            "LANGSMITH_TRACING": "false",
        }
        subprocess.run(
            [sys.executable, HERE / "four_outcomes.py"], env=os.environ | variables, check=True
        )
        eventually(lambda: len(spans(client)) >= 16, 60)
        yield client


def spans(client):
    return client.get("/v1/projects/default/spans").raise_for_status().json()["data"]


@pytest.mark.timeout(300)
def test_all_four_outcomes_come_back(backend):
    found = spans(backend)
    runs = {span["context"]["span_id"]: span for span in found if span["span_kind"] == "AGENT"}
    calls = {}
    for span in found:
        if span["span_kind"] == "TOOL":
            run = runs[span["parent_id"]]["attributes"]
            assert run["trueact.outcome"] == run["gen_ai.conversation.id"]
            calls[run["trueact.outcome"]] = span["attributes"]["trueact.effect"]
    assert Counter(span["span_kind"] for span in found) == {"AGENT": 4, "TOOL": 4, "LLM": 8}
    assert calls == dict(zip(OUTCOMES, ["applied", "absent", "absent", "applied"], strict=True))


@pytest.mark.timeout(300)
def test_the_documented_query_finds_the_silent_failure(backend):
    page = (HERE.parents[1] / "docs" / "frameworks.md").read_text()
    condition = re.search(r"```\n(attributes.*)\n```", page)[1]
    query = """query ($condition: String) { projects { edges { node {
        spans(first: 50, filterCondition: $condition) { edges { node { name attributes } } }
    } } } }"""
    reply = backend.post("/graphql", json={"query": query, "variables": {"condition": condition}})
    (project,) = reply.raise_for_status().json()["data"]["projects"]["edges"]
    (only,) = project["node"]["spans"]["edges"]
    assert only["node"]["name"].startswith("invoke_agent")
    assert '"silent"' in only["node"]["attributes"]
