"""smtplib against aiosmtpd. Its inbox counts the mails."""

import asyncio
import smtplib
from email.message import EmailMessage

import pytest
from aiosmtpd.controller import Controller

from tests.support.servers import free_ports
from tests.wire import cutting
from tests.wire.cutting import Relay, careless, chaotic, endings, once, returns_text

pytestmark = pytest.mark.usefixtures("trueact_sandbox")


class PostOffice:
    def __init__(self):
        self.inbox, self.replies, self.relay = [], {}, None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return self.replies.get("RCPT", "250 OK")

    async def handle_DATA(self, server, session, envelope):
        if "DATA" not in self.replies:
            self.inbox.append(envelope.rcpt_tos)
        return self.replies.get("DATA", "250 OK")

    async def handle_QUIT(self, server, session, envelope):
        return self.replies.get("QUIT", "221 Bye")

    def effects(self):
        return len(self.inbox)

    def lose_reply(self):
        self.relay.cut_after(b"\r\n.\r\n")

    def reject(self, is_on):
        self.replies = {"DATA": "554 Spam"} if is_on else {}

    def connect(self):
        return smtplib.SMTP("127.0.0.1", self.relay.port, "localhost", 30)

    async def send(self, to="ann@example.com"):
        message = EmailMessage()
        message["From"], message["To"], message["Subject"] = "shop@example.com", to, "Invoice"
        with self.connect() as smtp:
            smtp.send_message(message)


@pytest.fixture(scope="module")
def server():
    controller = Controller(PostOffice(), "127.0.0.1", *free_ports(1), server_hostname="localhost")
    controller.start()
    yield controller
    controller.stop()


@pytest.fixture
def office(server):
    server.handler.__init__()
    with Relay(server.port) as server.handler.relay:
        yield server.handler


@careless
def test_one_mail(office, style, fault, setup):
    cutting.check_cell(office, office.send, False, style, fault, setup)


def test_from_an_async_tool_s_thread(office):
    def send():
        return asyncio.to_thread(asyncio.run, office.send())

    cutting.check_cell(office, send, True, cutting.loops, "lost_reply", "bare")


def test_unwatched_it_goes_wrong(office):
    cutting.check_control(office, office.send, False)


@chaotic
def test_chaos(office, fault):
    cutting.check_chaos(office, office.send, False, fault, smtplib.SMTPServerDisconnected)


@pytest.mark.parametrize(
    ("replies", "to", "expected"),
    [
        ({}, "nobody@example.com", "rejected"),
        ({}, "nobody@example.com, ann@example.com", "landed"),
        ({"RCPT": "450 Later"}, "ann@example.com", "unsent"),
        ({"DATA": "451 Later"}, "ann@example.com", "unsent"),
        ({"DATA": "what"}, "ann@example.com", "unknown"),
        ({"QUIT": "500 What"}, "ann@example.com", "landed"),
    ],
)
def test_endings(office, replies, to, expected):
    office.relay.open()
    office.replies = replies
    assert cutting.fates(lambda: office.send(to)) == [f"MAIL 127.0.0.1: {expected}"]


@pytest.mark.parametrize("command", [b"ehlo", b"mail", b"rcpt", b"data"])
def test_a_drop_before_the_dot_sent_nothing(office, command):
    office.relay.open().cut_after(command)
    assert cutting.insist(lambda: returns_text(office.send)).is_done
    assert office.effects() == 1


def test_a_failed_goodbye_does_not_send_it_again(office):
    office.relay.open()
    office.replies = {"QUIT": "500 What"}
    story = once(lambda: cutting.loops(office.send), **cutting.checked_by(office.effects))
    assert (office.effects(), story.outcome) == (1, "success")


def test_a_failed_login(office):
    async def send():
        with office.connect() as smtp:
            smtp.login("shop", "hunter2")

    office.relay.open()
    assert endings(send) == ["unsent"]


def test_raw_commands(office):
    async def send():
        with office.connect() as smtp:
            smtp.ehlo(), smtp.mail("shop@example.com"), smtp.rcpt("ann@example.com")
            smtp.data("Hello")

    cutting.check_cell(office, send, False, cutting.loops, "lost_reply", "bare")


def test_several_mails_in_one_tool(office):
    async def send():
        with office.connect() as smtp:
            for to in ("ann", "ann", "bob"):
                smtp.sendmail("shop@example.com", f"{to}@example.com", "Hello")

    office.relay.open()
    cutting.check_healthy(send)
    assert office.effects() == 3


def test_a_lost_reply_holds_back_only_the_same_recipients(office):
    async def send():
        await returns_text(office.send)
        await office.send("bob@example.com")
        await office.send()

    office.relay.open()
    office.lose_reply()
    assert once(send).in_doubt
    assert office.inbox == [["ann@example.com"], ["bob@example.com"]]


def test_a_kept_connection_is_usable_after_a_hold_back(office):
    async def send():
        await returns_text(office.send)
        kept.sendmail("shop@example.com", "ann@example.com", "Hello")

    office.relay.open()
    with office.connect() as kept:
        office.lose_reply()
        assert once(send).in_doubt
        kept.sendmail("shop@example.com", "bob@example.com", "Hello")
    assert office.inbox == [["ann@example.com"], ["bob@example.com"]]


def test_a_later_failure_does_not_send_it_again(office):
    cutting.check_starting_over(office, office.send, False)
