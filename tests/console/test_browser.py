"""The console's jobs in Chromium, on the demo's calls. Effects are counted in the shop's books."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest
import uvicorn

import trueact
from tests.console.staff import put
from tests.report.test_browser import FLAGS, HOSTILE
from trueact import calls, consensus
from trueact._ledger.record import Event
from trueact.console import create_app

TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def url(page):
    app = create_app(token=TOKEN, trace_url="http://127.0.0.1/traces/{trace_id}?from=console")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            page.set_viewport_size({"width": 1100, "height": 800})
            page.goto(f"{url}/?token={TOKEN}")
            assert page.url == f"{url}/"
            yield url
        finally:
            server.should_exit = True
            thread.join()


def send(page, button):
    """Fills in the form that is open, and gives what the next page says of it."""
    page.locator("input[name=reason]:visible").fill("ticket 7")
    page.locator("input[name=by]:visible").fill("Ana")
    with page.expect_navigation():
        page.get_by_role("button", name=button).click()
    return page.locator("[role=status], [role=alert]").inner_text()


def do(page, label):
    page.locator("summary", has_text=label).click()
    return send(page, label)


def test_an_action_on_a_call(page, ids, shop, url):
    """One form serves every action, and test_jobs.py sends each."""
    rows = len(shop.rows)
    page.goto(f"{url}/calls/{ids['owed']}")
    assert (do(page, "Send it again"), len(shop.rows) - rows) == ("Status now: Done.", 1)
    assert "by Ana: ticket 7" in page.inner_text(".history")
    assert do(page, "Overrule") == "Status now: Not done."
    page.get_by_role("link", name="Calls").click()
    assert page.url == f"{url}/"


def test_pausing_a_tool_and_answering_a_review(page, ids, shop, url):
    page.get_by_role("link", name="Tools").click()
    page.get_by_text(re.compile(r"Pause refund\s")).click()
    assert send(page, "Pause") == "refund is paused."
    assert calls.paused() == {"refund": "by Ana: ticket 7"}
    with pytest.raises(trueact.Refused):
        shop.refund("A-1", "1.00 EUR")
    page.get_by_text(re.compile(r"Resume refund\s")).click()
    assert (send(page, "Resume"), calls.paused()) == ("refund is on again.", {})

    page.get_by_role("link", name="Reviews").click()
    page.get_by_role("link", name="Order A-1031").click()
    page.get_by_role("radio", name="no", exact=True).check()
    assert send(page, "Answer") == "Your answer is saved."
    review = consensus.get_review(ids["review"])
    assert (review.answer, review.history[-1][2]) == ("no", "by Ana: ticket 7")


def test_a_quoted_reference_is_found_and_settled_by_keyboard(page, url):
    call = put("3f9c02ab", trace_id="ab" * 16)

    def tab_to(text):
        for _ in range(15):
            page.keyboard.press("Tab")
            focused = page.locator(":focus")
            if focused.evaluate("it => it.ariaLabel || it.innerText") == text:
                assert focused.evaluate("it => getComputedStyle(it).outlineStyle") == "solid"
                return
        pytest.fail(f"Tab does not reach {text}")

    tab_to("Reference")
    with page.expect_navigation():
        page.keyboard.type(" 3F9C-02AB.\n")
    link = page.get_by_role("link", name="Open its trace").get_attribute("href")
    assert link == f"http://127.0.0.1/traces/{'ab' * 16}?from=console"
    tab_to("Mark as not done")
    for keys in ("Enter", "Tab", "n", "o", "Tab", "B", "o"):
        page.keyboard.press(keys)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert calls.get(call).history[-1][2] == "absent by Bo: no"


def test_users_text_stays_text_and_fits_a_phone(page, url):
    history, arguments = (Event(1.0, HOSTILE, HOSTILE),), {HOSTILE: json.dumps(f"{HOSTILE}\u202e")}
    call = put("a", tenant=HOSTILE, trace_id=HOSTILE, arguments=arguments, history=history)
    calls.pause(HOSTILE, reason=HOSTILE, force=True)
    with pytest.raises(consensus.NeedsReview) as asked:
        consensus.Panel({"a": lambda _: HOSTILE, "b": lambda _: "no"}).ask(HOSTILE)
    page.set_viewport_size({"width": 320, "height": 600})
    review = f"/reviews/{asked.value.reference}"
    for path in ("/", "/reviews", review, "/tools", f"/calls/{call}"):
        page.goto(url + path)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert HOSTILE[:60] in page.inner_text("main"), path
        assert page.locator("img, script").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") == 320, path
        unnamed = "[...document.querySelectorAll('input')].filter(i => i.labels?.length === 0)"
        assert page.evaluate(f"{unnamed}.every(i => i.ariaLabel)"), path
    assert f"{HOSTILE}\\u202e" in page.inner_text("main")


def test_the_demo_opens_it_and_ends_on_ctrl_c(page):
    command = [sys.executable, "-m", "trueact", "demo", "--console", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as demo:
        try:
            said = "".join(demo.stdout.readline() for _ in range(3))
            page.goto(re.search(r"http://127\.0\.0\.1:\S+", said)[0])
            assert page.locator(".rows li").count() == 7
            page.get_by_role("searchbox").fill(re.search(r"reference (\w+)", said)[1])
            page.get_by_role("button", name="Find").click()
            assert do(page, "Undo it") == "Status now: Undone."
        finally:
            demo.send_signal(signal.SIGINT)
        assert (demo.communicate(timeout=60)[1], demo.returncode) == ("", 0)
