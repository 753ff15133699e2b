"""Ctrl-C at every point of a call where Python can run a signal handler."""

import contextlib
import contextvars
import gc
import itertools
import sqlite3
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

import trueact
from trueact import Retry, TrueactError, verified
from trueact._ledger.urls import current_ledger

pytest_plugins = ["tests.support.telemetry"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def place_of(frame):
    """Not by `f_code`, which is slow to hash, and runs the audit hooks each time it is read."""
    return frame.f_globals.get("__name__"), frame.f_lineno, frame.f_lasti


def interrupt(call, tried):
    """Raise at the first new point: an entry to a Python function, or a return from a C one."""
    reached = []

    def hook(frame, event, argument):
        if event not in ("call", "c_return"):
            return
        # Python 3.14 runs handlers between taking a lock and entering its `with`, and so leaks it.
        if event == "c_return" and argument.__qualname__.lower().endswith("lock.__enter__"):
            return
        if (point := (event, place_of(frame), place_of(frame.f_back))) not in tried:
            tried.add(point)
            reached.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt

    gc.disable()  # Python drops an exception that is raised in a finalizer.
    try:
        sys.setprofile(hook)
        call()
    except KeyboardInterrupt:
        pass
    except BaseException as other:
        sys.setprofile(None)
        pytest.fail(f"Ctrl-C at {reached} arrived as {other!r}")
    finally:
        sys.setprofile(None)
        gc.enable()
    return reached and reached[0]


class Shop:
    """Its records are rows in a watched database."""

    def __init__(self):
        self.lose_reply = False
        options = {"settle": 0, "key": "order", "retry": Retry(deadline=1)}
        self.pay = verified(postcondition=self.is_paid, **options)(self.pay)
        self.books = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.books.execute("CREATE TABLE paid (number)")

    def pay(self, order: int) -> None:
        self.books.execute("INSERT INTO paid VALUES (?)", (order,))
        if self.lose_reply:
            raise TimeoutError

    def payments(self, order):
        return len(self.books.execute("SELECT 1 FROM paid WHERE number = ?", (order,)).fetchall())

    def is_paid(self, order):
        return self.payments(order) > 0


def test_at_every_point(request):
    shop, elsewhere, tried, numbers = Shop(), ThreadPoolExecutor(1), set(), itertools.count(1)
    trueact.configure(tenant="us")
    mails = Counter()

    @verified(watch=False)
    def mail(order: int) -> None:
        mails[order] += 1

    def episode(call, at):
        with trueact.run():
            span = trace.get_current_span()
            if call == "replay":
                shop.pay(at)
            where = interrupt(lambda: shop.pay(at), tried)
            assert trace.get_current_span() is span, where
            assert not current_ledger().heartbeat._leases, where
            for _ in range(2):  # As steps of a call left open, both would be sent.
                mail(at)
            assert mails[at] == 1, where
        with contextlib.suppress(TrueactError):  # On another thread, a lock left held would show.
            elsewhere.submit(shop.pay, at).result(10)
        assert shop.payments(at) == 1, where
        return where

    for call in ("first", "replay", "lost reply", "traced"):
        if call == "traced":
            request.getfixturevalue("telemetry")
        shop.lose_reply, before = call == "lost reply", len(tried)
        with trueact.run():  # Imports and caches are filled here.
            shop.pay(first := next(numbers)), shop.pay(first), mail(first)
        while contextvars.Context().run(episode, call, next(numbers)):
            pass
        assert len(tried) > before + 20
    elsewhere.shutdown()
