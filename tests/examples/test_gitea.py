"""examples/gitea_issues.py on a real Gitea, counted by its issue list, which does not lag."""

import itertools
import uuid
from collections import Counter

import httpx
import pytest

from tests.examples.scripts import run_example
from tests.support import servers
from tests.support.flavours import eventually

TITLES = {f"Disk {n} is full" for n in range(50)}


@pytest.fixture(scope="module")
def gitea():
    with servers.gitea() as server:
        yield server


@pytest.fixture
def api(gitea):
    headers = {"Authorization": f"token {gitea.token}"}
    with httpx.Client(
        base_url=f"{gitea.url}/api/v1", headers=headers, timeout=60, trust_env=False
    ) as client:
        yield client


def titles_left_by(gitea, api, *arguments):
    printed = run_example(
        "gitea_issues.py", *arguments, GITEA_URL=gitea.url, GITEA_TOKEN=gitea.token
    )
    repo, titles = printed.split()[-1], Counter()
    for page in itertools.count(1):
        issues = api.get(f"/repos/{repo}/issues", params={"page": page}).raise_for_status().json()
        if not issues:
            break
        titles.update(issue["title"] for issue in issues)
    assert printed == f"50 calls left {titles.total()} issues in {repo}\n"
    return titles


def test_fifty_calls_leave_fifty_issues(gitea, api):
    assert titles_left_by(gitea, api) == Counter(TITLES)


def test_blind_retries_leave_more(gitea, api):
    titles = titles_left_by(gitea, api, "--blind")
    assert titles.keys() == TITLES
    assert titles.total() > 50


def test_the_search_really_lags_so_one_look_before_a_retry_would_not_do(api):
    repo = api.post("/user/repos", json={"name": "lag"}).raise_for_status().json()["full_name"]

    def finds(word):
        return api.get(f"/repos/{repo}/issues", params={"q": word}).raise_for_status().json()

    for _ in range(50):
        word = uuid.uuid4().hex
        api.post(f"/repos/{repo}/issues", json={"title": "Lag", "body": word}).raise_for_status()
        if not finds(word):
            eventually(lambda word=word: finds(word), seconds=60)
            return
    pytest.fail("the search found every issue at once")
