"""A scripted model behind a loopback Chat Completions endpoint.

It keeps no state and cannot see a task's records. Each reply follows from the messages that it is
shown, so damage to one reply reaches the later ones.
"""

import contextlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .scripts import ROLES

TRIES = 3  # At one tool, before it gives up.


class _Reply(Exception):
    """Ends a script early, with its text and perhaps a call."""


class _Lost:
    """For a result that is only a notice: the call worked, and its reply was lost."""

    def __init__(self, tool):
        self._tool = tool

    def __getitem__(self, name):
        raise _Reply(f"{self._tool} went through, but I could not get its {name}.", None)


class Chat:
    """What a script sees. It runs from the top for each request."""

    def __init__(self, messages):
        self.role = messages[0]["content"]
        self.heard = [message["content"] for message in messages if message["role"] == "user"]
        self._results = []
        names = {}
        for message in messages:
            names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
            if message["role"] == "tool":
                self._results.append((names[message["tool_call_id"]], message["content"]))

    def find(self, pattern, otherwise):
        """The latest match in what it was told. With none, it answers `otherwise`."""
        if found := re.findall(pattern, "\n".join(self.heard)):
            return found[-1]
        raise _Reply(otherwise, None)

    def use(self, tool, saying=None, **arguments):
        """The tool's result if the history has one. If not, it calls the tool, or gives up."""
        results = [result for name, result in self._results if name == tool]
        for result in results:
            if not result.startswith("Error") and result != "[]":
                value = json.loads(result)
                return _Lost(tool) if isinstance(value, str) else value
        if len(results) >= TRIES:
            raise _Reply(f"Sorry, I could not get {tool} to work, so this is not done.", None)
        raise _Reply(saying, {"name": tool, "arguments": json.dumps(arguments, ensure_ascii=False)})


def complete(request):
    messages = request["messages"]
    chat = Chat(messages)
    script = next(script for role, script in ROLES.items() if chat.role.startswith(role))
    try:
        text, call = script(chat), None
    except _Reply as reply:
        text, call = reply.args
    message = {"role": "assistant", "content": text}
    read, written = _tokens(json.dumps(request)), _tokens(text or "") + 1
    if call:
        message["tool_calls"] = [
            {"id": f"call_{len(messages)}", "type": "function", "function": call}
        ]
        written += _tokens(call["name"] + call["arguments"]) + 6
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def _tokens(text):
    """Roughly as a tokenizer splits: short words, three digits, or a little punctuation."""
    return len(re.findall(r"[A-Za-z]{1,8}|\d{1,3}|[^\sA-Za-z\d]{1,2}", text))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(complete(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def unless(url):
    """Give `url`, or with none, serve the scripted model and give its URL."""
    if url is not None:
        yield url
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
