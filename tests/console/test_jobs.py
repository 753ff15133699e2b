"""The list, the search and the actions, in process. Effects are counted at the service."""

import asyncio
import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import trueact
from tests.console.staff import Staff, put, said
from tests.support.flavours import eventually
from trueact import calls, consensus, verified
from trueact._console import backlog, sight, views
from trueact._ledger import sqlite
from trueact._ledger.record import State
from trueact._ledger.urls import current_ledger


def test_the_list_is_paged_oldest_first_and_leaves_out_what_needs_nobody(monkeypatch):
    monkeypatch.setattr(sight, "PAGE", 2)
    waiting = [put(name) for name in "fedcb"]
    put("1", State.APPLIED), put("2", State.RUNNING, owner="a worker", lease=600.0)
    staff, path, seen = Staff(), ["/"], []
    while path:
        seen.append(staff.listed(path[0]))
        path = re.findall(r'rel="next" href="(.*?)"', staff.get(path[0]).text)
    assert seen == [waiting[:2], waiting[2:4], waiting[4:]]
    assert staff.listed("/?after=junk") == waiting[:2]


def test_a_long_backlog_is_not_read_for_each_page_and_never_shows_a_settled_call(monkeypatch):
    monkeypatch.setattr(sight, "PAGE", 2)
    waiting, staff = [put(f"{number:08x}") for number in range(backlog.SHORT + 2)], Staff()
    staff.get("/")
    loaded, load = [], sqlite.load_listed
    monkeypatch.setattr(sqlite, "load_listed", lambda *row: loaded.append(row) or load(*row))
    calls.resolve(waiting[0], applied=True, reason="seen")
    assert staff.listed() == waiting[1:2]
    assert staff.get(f"/search?q={waiting[-1][:8]}").url.path == f"/calls/{waiting[-1]}"
    assert loaded == []
    calls.resolve(waiting[1], applied=True, reason="seen")
    assert staff.listed() == waiting[2:4]


def test_a_long_backlog_is_counted_again_in_the_background(monkeypatch):
    monkeypatch.setattr(backlog, "SHORT", 0)
    monkeypatch.setattr(backlog, "_LEAST_REST", 0.0)
    first, staff = put("a"), Staff()
    assert staff.listed() == [first]
    second = put("b")
    eventually(lambda: staff.listed() == [first, second])


def test_a_reference_is_found_however_it_is_quoted():
    key = "9de63545-2c07-4a10-9663-2d8ca3a2b088"
    call, staff = put("ef01ab9c", State.APPLIED, key=key), Staff()
    put("0dd0dd0d", State.ADOPTED, alias=call)
    quotes = ["EF01AB9C", " ef01 ab9c. ", "(reference EF01-AB9C)", "Ref: #efOlab9c", "0dd0dd0d"]
    for quoted in [*quotes, call, key, key.upper().replace("-", "")]:
        assert staff.get("/search", params={"q": quoted}).url.path == f"/calls/{call}", quoted
    assert "No call has" in staff.get("/search?q=ef01ab9d").text
    for quoted in ("", "ef01", "%25" * 8, "%00", "my refund"):
        assert "not a reference" in staff.get(f"/search?q={quoted}").text
    twin = put("ef01ab9c1")
    assert sorted(staff.listed("/search?q=ef01ab9c")) == [call, twin]


def test_only_what_applies_is_offered_or_accepted(ids, shop):
    staff, running = Staff(), put("a", State.RUNNING, owner="a worker", lease=600.0)
    assert {name: staff.offered(call) for name, call in ids.items() if name != "review"} == {
        "done": ["undo", "overrule"],
        "unknown": ["applied", "absent", "dismiss"],
        "lost": ["applied", "absent", "dismiss"],
        "owed": ["retry", "applied", "dismiss"],
        "saga": ["verify", "absent", "applied", "dismiss"],
        "checkable": ["verify", "applied", "absent", "dismiss"],
        "pending": ["verify", "applied", "absent", "dismiss"],
    }
    assert staff.offered(running) == []
    assert "no tool named charge is loaded" in staff.get(f"/calls/{put('b', State.OWED)}").text
    before = calls.find("all"), shop.writes
    assert "cannot be done" in said(staff.act(ids["unknown"], "retry"))
    assert said(staff.act(ids["owed"], "retry", reason=" ")) == "Give a reason."
    page = staff.act(ids["owed"], "retry", reason="long " * 300)
    assert ("1000 characters" in said(page), 'value="long long' in page.text) == (True, True)
    assert (calls.find("all"), shop.writes) == before


def test_each_action_has_its_effect(ids, shop):
    def do(sample, label):
        form = rf'<summary>{label}.*?name="action" value="(\w+)"'
        action = re.search(form, staff.get(f"/calls/{ids[sample]}").text, re.DOTALL)[1]
        return said(staff.act(ids[sample], action, result=""))

    staff = Staff()
    for sample, label, status, change in [  # With how the shop's count of rows changes.
        ("checkable", "Check again", "Done", 0),
        ("unknown", "Mark as done", "Done", 0),
        ("unknown", "Overrule", "Not done", 0),
        ("lost", "Mark as not done", "Not done", 0),
        ("owed", "Send it again", "Done", 1),
        ("done", "Undo it", "Undone", -1),
        ("saga", "Finish undoing", "Undone", -1),
    ]:
        rows = len(shop.rows)
        assert (do(sample, label), len(shop.rows) - rows) == (f"Status now: {status}.", change)
    shop.rows.clear()  # The carrier drops the job that it had queued.
    assert "Expected, but not done" in do("pending", "Check again")
    assert (do("pending", "Dismiss"), shop.rows) == ("Status now: Not done.", {})
    assert "No call needs attention." in staff.get("/").text


def test_every_action_that_the_demo_offers_works(ids, shop):
    staff, ledger, rows = Staff(), current_ledger(), dict(shop.rows)
    stored = [*ledger.entries("", list(State))]
    for call in [each.id for each in stored]:
        for action in staff.offered(call):
            page = staff.act(call, action)
            assert said(page).startswith("Status now"), (call, action)
            assert "by ana: the customer rang" in page.text, (call, action)
            assert not calls.get(call).unresolved, (call, action)
            for entry in [*ledger.entries("", list(State))]:  # Back to how it all was.
                ledger.delete(entry)
            for entry in stored:
                ledger.write(replace(entry, version=0), durable=False)
            shop.rows = dict(rows)


def test_a_saga_that_has_paused_for_a_person_can_be_undone(shop, run):
    pause = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph"})
    with contextlib.suppress(pause), trueact.saga():
        shop.refund("A-1", "1.00 EUR")
        raise pause
    staff = Staff()
    (saga,) = staff.listed()
    assert "Paused for a person" in staff.get("/").text
    assert (staff.offered(saga), len(shop.rows)) == (["undo", "dismiss"], 1)
    assert (said(staff.act(saga, "undo")), shop.rows) == ("Status now: Undone.", {})


def test_every_state_has_words():
    staff, states = Staff(), [each for each in State if each is not State.ADOPTED]
    pages = [staff.get(f"/calls/{put(f'{n:02}', state)}").text for n, state in enumerate(states)]
    assert len({re.search(r'class="badge \w+">(.+?)<', page)[1] for page in pages}) == len(states)


@pytest.mark.parametrize(
    ("sample", "actions"),
    [
        ("unknown", ("applied", "absent")),
        ("owed", ("retry", "retry")),
        ("owed", ("retry", "dismiss")),
        ("done", ("undo", "overrule")),
    ],
)
def test_of_two_people_who_act_at_once_one_wins(ids, shop, monkeypatch, sample, actions):
    path, writes, both = f"/calls/{ids[sample]}", shop.writes, threading.Barrier(2, timeout=30)
    admit = views.Views._deed
    # Both get past the console's own look at the version, so only the ledger can tell them apart.
    monkeypatch.setattr(views.Views, "_deed", lambda *all: (admit(*all), both.wait())[0])

    def act(name, action):
        staff = Staff(name=name)
        return staff.post(path, data=staff.form(path, action=action))

    with ThreadPoolExecutor() as pool:
        pages = [*pool.map(act, ("ana", "bo"), actions)]
    statuses = [page.status_code for page in pages]
    assert sorted(statuses) == [200, 409]
    assert "nothing was done" in said(pages[statuses.index(409)])
    history = str(calls.get(ids[sample]).history)
    assert ["by ana" in history, "by bo" in history] == [each == 200 for each in statuses]
    assert shop.writes - writes == (actions[statuses.index(200)] == "retry")


def test_a_page_that_is_out_of_date_changes_nothing(ids):
    ana, bo, call, review = Staff(), Staff(), f"/calls/{ids['lost']}", f"/reviews/{ids['review']}"
    late = bo.form(call, action="overrule"), bo.form(review, choice=1)
    ana.act(ids["lost"], "applied")
    ana.post(review, data=ana.form(review, choice="other", other="42"))
    for path, form in zip((call, review), late, strict=True):
        assert "nothing was done" in said(bo.post(path, data=form))
    assert calls.get(ids["lost"]).state == "applied"
    assert consensus.get_review(ids["review"]).answer == 42


@pytest.mark.parametrize(("kind", "expected"), [(str, "1042"), (int, 1042)])
def test_a_repeat_gets_the_id_that_was_typed(run, kind, expected):
    @verified
    def book() -> kind:
        raise TimeoutError

    with pytest.raises(trueact.InDoubt) as doubt:
        book()
    Staff().act(doubt.value.reference, "applied", result="1042")
    assert book() == expected


def test_a_slow_async_undo_goes_on_after_the_page_has_answered(monkeypatch):
    monkeypatch.setattr(views, "PATIENCE", 0.01)
    may_end, undone = threading.Event(), []

    async def cancel(order):
        await asyncio.to_thread(may_end.wait, 30)
        undone.append(order)

    @verified(undo=cancel)
    async def book(order: str) -> None:
        await note(order)

    @verified
    async def note(order: str) -> None: ...

    with trueact.run():
        asyncio.run(book("A"))
    outer, step = calls.find("all")
    with Staff() as staff:
        assert staff.listed(f"/calls/{outer.id}") == [step.id]
        assert staff.listed(f"/calls/{step.id}") == [outer.id]
        assert "taking a while" in said(staff.act(outer.id, "undo"))
        may_end.set()
        eventually(lambda: calls.get(outer.id).state == "undone")
    assert undone == ["A"]


def test_an_old_page_does_not_lift_a_newer_pause():
    calls.pause("charge", reason="a short outage", force=True)
    staff = Staff()
    late = staff.form("/tools", tool="charge", action="resume")
    calls.resume("charge")
    calls.pause("charge", reason="it charges twice", force=True)
    assert "nothing was done" in said(staff.post("/tools", data=late))
    assert [*calls.paused()] == ["charge"]
    staff.post("/tools", data=staff.form("/tools", tool="charge", action="resume"))
    assert calls.paused() == {}


def test_a_second_click_is_not_told_that_the_call_was_never_sent(ids, shop):
    """A browser shows only the answer to the last click."""
    staff, path, writes = Staff(), f"/calls/{ids['owed']}", shop.writes
    form = staff.form(path, action="retry")
    staff.post(path, data=form)
    assert "first click" in said(staff.post(path, data=form))
    assert shop.writes - writes == 1


def test_a_call_whose_undo_is_unfinished_can_be_left_to_stand():
    call = put("a", State.UNDOING, key="a key")
    assert said(Staff().act(call, "applied")) == "Status now: Done."


def test_a_call_is_shown_by_the_title_that_its_customer_read():
    @verified(name="mail", title="Your <receipt>")
    def mail(order: str) -> None:
        raise TimeoutError

    with trueact.run(), pytest.raises(trueact.InDoubt):
        mail("A")
    staff, shown = Staff(), "Your &lt;receipt&gt; (mail)"
    (call,) = staff.listed()
    assert f"<strong>{shown}</strong>" in staff.get("/").text
    assert f"<h1>{shown} " in staff.get(f"/calls/{call}").text
