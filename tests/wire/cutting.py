"""A relay that cuts connections, tools as careless people write them, and a model that insists."""

import contextlib
import inspect
import select
import socket
import textwrap
import threading
import urllib.request
import uuid
from dataclasses import dataclass
from itertools import product

import pytest

import trueact
from tests.support.flavours import Flavour
from tests.support.python import python


class Relay:
    """Passes bytes between loopback ports. It refuses connections until it is opened."""

    def __init__(self, behind):
        self._behind, self._marker, self._threads = behind, None, []
        self._is_open = False
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self._sockets = [self._socket]

    def open(self):
        if not self._is_open:
            self._is_open = True
            self._socket.listen()
            self._start(self._accept)
        return self

    def cut_after(self, marker, once_done=lambda: True):
        """Let `marker` through once, and hang up in place of the first reply after `once_done`."""
        self._marker, self._once_done = marker, once_done

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        for thread in self._threads:
            thread.join()
        self._socket.close()

    def _start(self, job, *args):
        thread = threading.Thread(target=job, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                self._sockets.append(client)
                self._start(self._pass, client)

    def _pass(self, client):
        is_cutting = False
        with client, contextlib.suppress(OSError), socket.socket() as server:
            server.connect(("127.0.0.1", self._behind))
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or (source is server and is_cutting and self._once_done()):
                    return
                if source is client and self._marker and self._marker in data:
                    is_cutting, self._marker = True, None
                if not (source is server and is_cutting):
                    (server if source is client else client).sendall(data)


async def done(value):
    """What a blocking client returned, or what an async one will."""
    return await value if inspect.isawaitable(value) else value


@contextlib.asynccontextmanager
async def entered(manager):
    """`with` or `async with`, whichever it takes."""
    if hasattr(manager, "__aenter__"):
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


async def raises(send):
    await send()
    return "Done."


async def returns_text(send):
    try:
        return await raises(send)
    except Exception:
        return "Sorry, please try again."


async def rewords(send):
    if await returns_text(send) != "Done.":
        raise RuntimeError("The order could not be placed.")
    return "Done."


async def loops(send):
    for _ in range(2):
        with contextlib.suppress(Exception):
            return await raises(send)
    return await raises(send)


# Each way of handling errors meets each fault, and a lost reply both with a postcondition and bare.
careless = pytest.mark.parametrize(
    ("style", "fault", "setup"),
    [
        *product([raises, returns_text, rewords, loops], ["lost_reply"], ["bare", "checked"]),
        *product([raises, loops], ["refused"], ["bare"]),
        *product([returns_text, rewords], ["refused"], ["checked"]),
        *product([returns_text, rewords], ["rejected"], ["bare"]),
        *product([raises, loops], ["rejected"], ["checked"]),
    ],
)


@dataclass
class Story:
    answers: list
    outcome: str

    @property
    def is_done(self):
        return self.answers[-1] == "Done."

    @property
    def in_doubt(self):
        return isinstance(self.answers[-1], trueact.InDoubt)


def insist(body, is_async=False, mend=lambda: None, tries=3, **options):
    """Call `body` as a tool until it says that it worked. The fault is mended after one call."""

    async def place():
        return await body()

    tool = Flavour(is_async).verified(name=uuid.uuid4().hex, **options)(place)
    answers = []
    with trueact.run() as run:
        while len(answers) < tries and answers[-1:] != ["Done."]:
            try:
                answers.append(tool())
            except Exception as error:
                answers.append(error)
            mend()
    return Story(answers, run.outcome)


def once(body, is_async=False, **options):
    return insist(body, is_async, tries=1, **options)


def checked_by(effects):
    return {"postcondition": lambda: effects() > 0, "settle": 0.01, "retry": trueact.Retry(1)}


def check_cell(service, send, is_async, style, fault, setup):
    """`service` has a `relay`, counts its `effects()`, and can `lose_reply()` and `reject()`."""
    if fault != "refused":
        service.relay.open()
    if fault == "lost_reply":
        service.lose_reply()
    service.reject(fault == "rejected")

    def mend():
        service.relay.open()
        service.reject(False)

    options = checked_by(service.effects) if setup == "checked" else {}
    story = insist(lambda: style(send), is_async, mend, **options)
    assert service.effects() == 1, story
    if (fault, setup) == ("lost_reply", "bare"):
        assert story.in_doubt, story
        assert story.outcome != "success"
    else:
        assert not trueact.calls.find(), story
    if fault != "lost_reply":
        assert story.is_done, story
        assert len(story.answers) == 2, story


def check_chaos(service, send, is_async, fault, lost):
    """The client raises its own error, `lost`, and whatever retries after that is held back."""
    errors = []

    async def noting():
        try:
            await send()
        except Exception as error:
            errors.append(error)
            raise

    service.relay.open()
    with trueact.chaos.inject(fault):
        story = once(lambda: loops(noting), is_async)
    assert service.effects() == (fault == "lost_reply")
    assert story.in_doubt, story
    assert isinstance(errors[0], lost)
    # On a client's own thread, as aiosqlite has, the hold-back is an ordinary exception.
    assert all("was held back" in str(error) for error in errors[1:]), errors


chaotic = pytest.mark.parametrize("fault", ["lost_reply", "lost_request:on=wire"])


def check_control(service, send, is_async):
    """Unwatched, a loop writes twice, and a swallowed refusal passes for a success."""
    story = once(lambda: returns_text(send), is_async, watch=False)
    assert (service.effects(), story.outcome) == (0, "success")
    service.relay.open()
    service.lose_reply()
    assert once(lambda: loops(send), is_async, watch=False).is_done
    assert service.effects() == 2


def effects_of_starting_over(service, send, is_async, **options):
    """Of a loop in which `send` lands each time, and the next request finds no server."""

    async def both():
        await send()
        opener.open(f"http://127.0.0.1:{nobody.port}/receipts", b"{}")

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    service.relay.open()
    before = service.effects()
    with Relay(0) as nobody:
        once(lambda: loops(both), is_async, **options)
    return service.effects() - before


def check_starting_over(service, send, is_async):
    assert effects_of_starting_over(service, send, is_async) == 1
    assert effects_of_starting_over(service, send, is_async, watch=False) == 3


def check_healthy(job, is_async=False):
    story = once(lambda: raises(job), is_async)
    assert (story.answers, story.outcome) == (["Done."], "success")
    assert not trueact.calls.find()


def fates(job, is_async=False):
    """How each write of `job` is listed, if the tool fails afterwards."""

    async def body():
        with contextlib.suppress(Exception):
            await job()
        raise TimeoutError

    once(body, is_async)
    history = trueact.calls.find("all")[-1].history
    return [detail for _, kind, detail in history if kind == "write"]


def endings(job, is_async=False):
    return [each.rpartition(" ")[2] for each in fates(job, is_async)]


def in_a_new_process(script):
    """For what depends on the order of imports and patches."""
    ended = python("-c", textwrap.dedent(script))
    assert ended.returncode == 0, ended.stderr
    assert "client_not_hooked" not in ended.stdout + ended.stderr
