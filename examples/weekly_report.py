"""A LangGraph agent writes a weekly report from a service in trouble. Needs `trueact[langgraph]`.

    python examples/weekly_report.py

The live sales answer 429, so it waits as told, and then uses last night's snapshot, dated. The
regional returns are down. Reading every region's would widen the query, so it asks you first, and
stops if nobody is there. The model is scripted, and the service is a fake on this machine.
"""

import json
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import trueact
from trueact.recovery import Dated, Fallback


class Service(BaseHTTPRequestHandler):
    def do_GET(self):
        now = datetime.now(UTC)
        status, body = {
            "/sales": (429, {}),
            "/snapshot": (200, {"orders": 412, "as_of": (now - timedelta(hours=9)).isoformat()}),
            "/returns": (503, {}),
            "/all-returns": (200, {"north": 7, "south": 12, "as_of": now.isoformat()}),
        }[self.path.partition("?")[0]]
        print(f"  service at {time.monotonic() - began:4.1f} s: {status} {self.path}")
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


began = time.monotonic()
server = HTTPServer(("127.0.0.1", 0), Service)


def get(path, **query):
    url = f"http://127.0.0.1:{server.server_port}{path}?{urlencode(query)}"
    with build_opener(ProxyHandler({})).open(url, timeout=30) as reply:
        return json.load(reply)


def dated(data):
    as_of = datetime.fromisoformat(data.pop("as_of"))
    return Dated(data, as_of)


def nightly_snapshot(region):
    return dated(get("/snapshot", region=region))


def returns_of_all_regions():
    return dated(get("/all-returns"))


read = trueact.Policy(kind="read", retry=trueact.Retry(attempts=2))


@trueact.verified(read, fallback=Fallback(max_age=timedelta(days=1), to=nightly_snapshot))
def sales(region: str) -> dict:
    """This week's sales in a region."""
    return get("/sales", region=region)


@trueact.verified(read, fallback=Fallback(max_age=3600, to=returns_of_all_regions, changes="scope"))
def returns(region: str) -> dict:
    """This week's returns in a region."""
    return get("/returns", region=region)


class ScriptedModel(BaseChatModel):
    """Calls each tool, and then reports the last line of each result. It drops the labels."""

    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, **_):
        results = [message for message in messages if message.type == "tool"]
        if len(results) < 2:
            name = ["sales", "returns"][len(results)]
            call = {"name": name, "args": {"region": "north"}, "id": name}
            reply = AIMessage("", tool_calls=[call])
        else:
            known = [each for each in results if each.status != "error"]
            lines = [f"{each.name}: {each.text.splitlines()[-1]}" for each in known]
            reply = AIMessage("\n".join(["Weekly report", *lines]))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agrees(question):
    try:
        return input(f"\n{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print("\nNobody is there.")
        return False


def main():
    threading.Thread(target=server.serve_forever, daemon=True).start()
    trueact.instrument(disclose=True)

    agent = create_agent(ScriptedModel(), [sales, returns], checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "weekly"}}
    state = agent.invoke({"messages": [("user", "Write the north's weekly report.")]}, config)
    while pauses := state.get("__interrupt__"):
        asked = pauses[0].value
        answer = asked["yes"] if agrees(asked["question"]) else "no"
        state = agent.invoke(Command(resume=answer), config)
    print(f"\n{state['messages'][-1].text}")


if __name__ == "__main__":
    main()
