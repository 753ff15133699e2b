"""Open 50 issues on your own Gitea, through a proxy that loses every third reply.

    pip install httpx
    export GITEA_URL=http://127.0.0.1:3000
    export GITEA_TOKEN=...   # with write access to user, repository and issue
    python examples/gitea_issues.py           # leaves 50
    python examples/gitea_issues.py --blind   # leaves more

Each run makes a new private repository, trueact-example-*, and leaves it for you to look at.
"""

import contextlib
import os
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
from lossy_proxy import lossy_proxy

from trueact import Applied, Key, current, verified

gitea = httpx.Client(timeout=30)


def find_issue(repo: str) -> Applied | bool:
    marker = uuid.UUID(current().key).hex  # One word, for the search index.
    found = gitea.get(f"/repos/{repo}/issues", params={"q": marker, "state": "all"})
    for issue in found.raise_for_status().json():
        if marker in issue["body"]:
            return Applied(issue["number"])  # Stands in for the reply, if that was lost.
    return False


# Gitea's search shows a new issue about a second late, so "not found" proves nothing at first.
# A generous `settle` costs time only when a write was really lost.
@verified(postcondition=find_issue, settle=30, key=Key("repo", "incident", ignore="title"))
def open_issue(repo: str, incident: str, title: str) -> int:
    return create(repo, title, f"{incident}\n<!-- {uuid.UUID(current().key).hex} -->")


def open_issue_blindly(repo: str, incident: str, title: str) -> int:
    for _ in range(9):
        with contextlib.suppress(httpx.TransportError):
            return create(repo, title, incident)
    return create(repo, title, incident)


def create(repo: str, title: str, body: str) -> int:
    reply = gitea.post(f"/repos/{repo}/issues", json={"title": title, "body": body})
    return reply.raise_for_status().json()["number"]


def main() -> None:
    url = httpx.URL(os.environ.get("GITEA_URL", "http://127.0.0.1:3000"))
    if url.scheme != "http" or not os.environ.get("GITEA_TOKEN"):
        sys.exit("Set GITEA_TOKEN, and GITEA_URL to the http:// address of a local Gitea.")
    tool = open_issue_blindly if "--blind" in sys.argv else open_issue
    gitea.headers["Authorization"] = f"token {os.environ['GITEA_TOKEN']}"
    gitea.base_url = url.copy_with(path="/api/v1")
    new = {"name": f"trueact-example-{uuid.uuid4().hex[:8]}", "private": True}
    repo = gitea.post("/user/repos", json=new).raise_for_status().json()["full_name"]

    with lossy_proxy(url.host, url.port or 80, write_marker=b"POST ") as port:
        gitea.base_url = f"http://127.0.0.1:{port}/api/v1"
        with ThreadPoolExecutor(10) as pool:
            numbers = list(
                pool.map(lambda n: tool(repo, f"INC-{n}", f"Disk {n} is full"), range(50))
            )
        issues = gitea.get(f"/repos/{repo}/issues").headers["X-Total-Count"]
    print(f"{len(numbers)} calls left {issues} issues in {repo}")


if __name__ == "__main__":
    try:
        main()
    except httpx.HTTPError as error:
        sys.exit(f"{error}\nCheck that Gitea is running, and GITEA_URL and GITEA_TOKEN.")
