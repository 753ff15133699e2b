import contextlib
import itertools
from dataclasses import dataclass

import pytest
import requests

import trueact
from tests.ledger.workers import Victim
from tests.services import tools
from tests.services.fronts import TOKEN, Front, SlackMock, StripeMock, passing_to
from tests.support import servers
from tests.wire.conftest import loopback_only  # noqa: F401
from trueact._engine.call import ToolCall

_numbers = itertools.count()


@dataclass
class World:
    """`effects()` asks the service's own records, and goes round the front."""

    name: str
    front: Front
    token: str
    where: str
    effects: object

    def tool(self, **options):
        return tools.tool_for(self.name, self.front.url, self.token, **options)

    def crash(self, fault):
        """Make the call in another process, which is killed as it waits for the reply."""

        def call():
            trueact.configure(lease=0.1)
            tools.call(self.tool(), self.where)

        victim = Victim()
        self.front.faults, self.front.on_loss = [fault], victim.kill
        victim.run(call)


@pytest.fixture
def front(loopback_only, monkeypatch):  # noqa: F811
    """Makes fronts. Trueact's back-off is cut short, and `settle` is not."""
    back_off = ToolCall._back_off

    def at_once(call, failed):
        call.runtime.jitter = lambda: -1.0
        return back_off(call, failed)

    monkeypatch.setattr(ToolCall, "_back_off", at_once)
    with contextlib.ExitStack() as stack:
        yield lambda *given: stack.enter_context(contextlib.closing(Front(*given)))


@pytest.fixture
def stripe(front):
    mock = StripeMock()
    return World("stripe", front(mock), TOKEN, "ch_1", lambda: mock.refunds)


@pytest.fixture
def slack(front):
    mock = SlackMock()
    return World("slack", front(mock), TOKEN, "#general", lambda: mock.own)


@pytest.fixture(scope="session")
def gitea_server():
    with servers.gitea() as server, requests.Session() as session:
        session.trust_env, session.headers["Authorization"] = False, f"token {server.token}"
        yield server, session


@pytest.fixture
def gitea(front, gitea_server):
    server, session = gitea_server
    name = f"shop{next(_numbers)}"
    session.post(f"{server.url}/api/v1/user/repos", json={"name": name}).raise_for_status()
    where = f"/api/v1/repos/dev/{name}"

    def effects(of="issues"):
        return session.get(f"{server.url}{where}/{of}?state=all&limit=50").json()

    return World("gitea", front(passing_to(server.url)), server.token, where, effects)


@pytest.fixture
def sqs(front):
    """moto is an emulator. It is asked in this process, with no server of its own."""
    from moto.core.request import Request
    from moto.sqs.models import sqs_backends
    from moto.sqs.responses import SQSResponse

    def behind(asked):
        url = f"http://{asked.headers['Host']}{asked.target}"
        request = Request.from_primitives("POST", url, dict(asked.headers), asked.body)
        status, headers, content = SQSResponse.dispatch(request, url, request.headers)
        return status, headers, content.encode() if isinstance(content, str) else content

    backend, name = sqs_backends["123456789012"]["us-east-1"], f"orders{next(_numbers)}.fifo"
    queue = backend.create_queue(name, FifoQueue="true")
    served = front(behind)
    where = f"{served.url}/123456789012/{name}"
    return World("sqs", served, "none", where, lambda: [each.body for each in queue._messages])


@pytest.fixture(params=["stripe", "gitea", "slack", "sqs"])
def world(request):
    return request.getfixturevalue(request.param)
