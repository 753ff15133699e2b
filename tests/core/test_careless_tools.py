"""Values, postconditions, streams and errors as people really write them, with nothing watched."""

import io
import logging
import signal
import tempfile

import pytest

import trueact
from tests.support.bank import Bank, Declined, ServiceError, stored
from trueact import Applied, InDoubt, Key, NotApplied, calls, verified
from trueact._wire.writes import Fate, Write, watching

pytestmark = pytest.mark.usefixtures("trueact_sandbox", "run")


def returning(flavour, *values, **options):
    left = list(values)
    return flavour.verified(**options)(lambda order: left.pop(0))


class TestErrorsAsValues:
    @pytest.mark.parametrize(
        "failure",
        ["Error: declined", '{"error": "no"}', {"error": "declined"}, {"status": "error"}],
        ids=str,
    )
    def test_is_handed_on_and_a_repeat_runs(self, flavour, run, failure):
        charge = returning(flavour, failure, "paid", key="order")
        assert (charge("A"), run.calls[0].outcome, charge("A")) == (failure, "reported", "paid")

    @pytest.mark.parametrize(
        "result",
        [
            *("Error rate is 0.1%", "Error handling guide saved", "Sent: Error: disk full"),
            *({"error": None}, {"errors": []}, {"id": "job_1", "status": "failed"}, ["error"], 0),
        ],
        ids=str,
    )
    def test_a_result_that_only_mentions_one_is_replayed(self, flavour, result):
        charge = returning(flavour, result, "again")
        assert [charge("A"), charge("A")] == [result, result]

    def test_failed_replaces_the_rule(self, flavour):
        charge = returning(flavour, {"error": "the log's"}, "again", failed=lambda result: False)
        assert charge("A") == charge("A")

    @pytest.mark.parametrize(
        "words",
        [
            "Error: Lost connection to MySQL server",
            {"ok": False, "error": "timed out"},
            "Error: 502",
            {"error": "upstream failed", "status": 502},
            "Error: no reply from the bank",
            "Error: ('Connection aborted.', RemoteDisconnected('no more'))",
        ],
        ids=str,
    )
    def test_one_that_tells_of_a_lost_reply_is_in_doubt(self, flavour, words):
        charge = returning(flavour, words, "again")
        for _ in range(2):
            with pytest.raises(InDoubt):
                charge("A")

    @pytest.mark.parametrize(
        "words",
        [
            "Error: 500 is over the limit",
            "Error 550 mailbox does not exist",
            "Error: refund deadline exceeded",
            "Error: no reply address was given",
        ],
    )
    def test_one_that_only_sounds_like_that_is_a_refusal(self, flavour, words):
        charge = returning(flavour, words, "again")
        assert [charge("A"), charge("A")] == [words, "again"]

    def test_false_leaves_no_tombstone_and_frees_its_key(self, flavour):
        answers = [False, False, True]
        charge = flavour.verified(key="order")(lambda order, card: answers.pop(0))
        for card in ("expired", "stolen"):
            with trueact.run(tenant="t"):
                assert charge("A", card) is False
        calls.purge(0)
        with trueact.run(tenant="t"):
            assert charge("A", "stolen") is True


class NoResultFound(Exception):
    """As SQLAlchemy names it."""


class TestAPostconditionThatHeldBefore:
    def refund(self, flavour, bank, **options):
        bank.script.insert(0, "ok")
        bank.charge("A")  # Last week's.
        return bank.tool(flavour, **{"postcondition": bank.exists, "settle": 1, **options})

    def test_does_not_vouch_now_or_later(self, flavour):
        refund = self.refund(flavour, Bank("lost_request"))
        for _ in range(2):
            with pytest.raises(InDoubt, match="already held"):
                refund("A")
        assert [each.state for each in calls.verify()] == ["in_doubt"]

    def failing_first(self, check, *failures):
        left = list(failures)

        def read(order):
            if not left:
                return check(order)
            if isinstance(failure := left.pop(0), BaseException):
                raise failure
            return failure

        return read

    @pytest.mark.parametrize(
        "failures",
        [[TimeoutError()], [TimeoutError()] * 2, [KeyError("data")], [trueact.Unknown()], ["yes"]],
    )
    def test_does_not_vouch_if_the_first_read_fails(self, flavour, failures):
        bank = Bank("lost_request")
        check = self.failing_first(bank.exists, *failures)
        with pytest.raises(InDoubt, match="already held"):
            self.refund(flavour, bank, postcondition=check)("A")
        assert [each.state for each in calls.verify()] == ["in_doubt"]
        assert len(bank.charges) == 1

    @pytest.mark.parametrize(
        "failure", [TimeoutError(), ServiceError(404), KeyError("A"), IndexError(), NoResultFound()]
    )
    def test_a_blip_is_read_again_and_not_found_means_absent(self, flavour, failure):
        bank = Bank("lost_reply")
        with pytest.raises(trueact.ResultLost):
            bank.tool(flavour, postcondition=self.failing_first(bank.exists, failure))("A")
        assert len(bank.charges) == 1

    @pytest.mark.parametrize("fault", ["ok", "lost_reply"])
    def test_one_that_goes_by_the_key_needs_no_first_read(self, flavour, fault):
        bank = Bank(fault)
        check = self.failing_first(bank.find, trueact.Unknown())
        assert self.refund(flavour, bank, postcondition=check)("A") == "receipt-2"
        assert (len(bank.charges), stored("unverified")) == (2, [])

    def test_one_that_goes_by_the_key_settles_a_call_that_was_cut_off(self):
        bank = Bank()
        check = self.failing_first(bank.find, trueact.Unknown(), KeyboardInterrupt())
        charge = verified(postcondition=check)(bank.charge)
        with pytest.raises(KeyboardInterrupt):
            charge("A")
        assert (charge("A"), len(bank.charges)) == ("receipt-1", 1)

    def test_one_that_ignores_the_key_is_not_trusted_for_a_passing_404(self, flavour):
        answers = iter([True, True, ServiceError(404)])

        def check(order):
            if isinstance(answer := next(answers, True), Exception):
                raise answer
            return answer

        with pytest.raises(InDoubt, match="already held"):
            self.refund(flavour, Bank("lost_request"), postcondition=check)("A")

    def test_with_no_first_read_an_effect_beside_the_tools_own_error_is_a_doubt(self):
        rows = {}

        @verified(postcondition=lambda order: Applied(rows.get(order)["id"]))
        def book(order):
            rows[order] = {"id": "b1"}
            raise Declined("cannot read the reply")

        with pytest.raises(Declined):
            book("A")
        assert [each.state for each in calls.find()] == ["in_doubt"]

    def test_a_later_read_that_finds_nothing_makes_up_for_the_first(self, flavour):
        bank = Bank("lost_reply")
        check = self.failing_first(bank.exists, trueact.Unknown(), False)
        with pytest.raises(trueact.ResultLost):
            bank.tool(flavour, postcondition=check, settle=30)("A")
        assert len(bank.charges) == 1

    def test_does_not_confirm_a_request_whose_lost_reply_the_tool_ignored(self):
        @verified(postcondition=lambda: True)
        def refund():
            for host, fate in ("audit", Fate.LANDED), ("bank", Fate.UNKNOWN):
                watching().end(watching().begin(Write("POST", host)), fate)
            return "refunded"

        assert refund() == "refunded"
        assert [each.state for each in calls.verify()] == ["unverified"]

    def test_a_business_key_still_notices_that_its_effect_is_gone(self, flavour):
        bank = Bank()
        check = self.failing_first(bank.exists, trueact.Unknown())
        charge = bank.tool(flavour, postcondition=check, key="order")
        charge("A")
        bank.refund("A")
        with pytest.raises(trueact.Repeated, match="no longer there"):
            charge("A")

    def test_leaves_a_healthy_call_alone(self, flavour, run):
        assert self.refund(flavour, Bank())("A") == "receipt-2"
        assert (run.calls[0].effect, stored("unverified")) == ("applied", [])

    def test_a_keyed_call_is_resent(self, flavour):
        bank = Bank("lost_request", honours_keys=True)
        assert self.refund(flavour, bank, kind="keyed")("A") == "receipt-3"

    @pytest.mark.parametrize("way", ["key", "result", "before", "idempotent"])
    def test_one_about_this_very_call_is_not_read_first(self, flavour, way):
        bank = Bank()
        options = {
            "key": {"postcondition": bank.find},
            "result": {"postcondition": lambda order, result: bank.exists(order)},
            "before": {"postcondition": bank.exists, "before": lambda: 0},
            "idempotent": {"postcondition": bank.exists, "kind": "idempotent"},
        }
        bank.tool(flavour, **options[way])("A")
        assert len(bank.reads) == 1

    def test_the_first_read_may_fail_quietly(self, flavour, caplog):
        bank = Bank()
        assert bank.tool(flavour, postcondition=lambda: Applied(bank.charges[0].receipt))("A")
        assert "callback_failed" not in caplog.text


@pytest.mark.parametrize("nothing", [None, [], 0])
@pytest.mark.parametrize("fault", ["no_op", "lost_request"])
def test_nothing_from_a_postcondition_is_no_success_and_no_leave_to_resend(flavour, nothing, fault):
    bank = Bank(fault)
    charge = bank.tool(flavour, postcondition=lambda: bool(bank.charges) or nothing, settle=0.1)
    for _ in range(2):
        with pytest.raises(InDoubt) as raised:
            charge("A")
    assert "Return False" in raised.value.__notes__[0]
    assert len(bank.requests) == 1


def test_none_while_a_read_lags_is_waited_out(flavour):
    answers = iter([None, None, None, True])
    assert Bank().tool(flavour, postcondition=lambda: next(answers), settle=5)("A") == "receipt-1"


def test_the_log_says_where_a_postcondition_raised_but_not_what(flavour, caplog):
    def find():
        raise KeyError("hunter2")

    with caplog.at_level(logging.DEBUG):
        Bank().tool(flavour, postcondition=find)("A")
    assert f"{__file__}:{find.__code__.co_firstlineno + 1} in find" in caplog.text
    assert "hunter2" not in caplog.text


class TestTheToolsOwnWords:
    def test_of_a_result(self, flavour):
        refund = returning(flavour, "Queued as #7", postcondition=lambda: False, settle=0)
        with pytest.raises(NotApplied, match="Queued as #7"):
            refund("A")

    @pytest.mark.parametrize(
        "words",
        [
            "no answer for s3cr3t-arg",
            "no answer for s3cr3t-env",
            "no answer from https://ann:s3cr3t@example.com/pay",
            "no answer from https://example.com/pay?sig=s3cr3t",
            "no answer with url: /services/T0/B0/s3cr3ts3cr3ts3cr3ts3cr3t (Caused by it)",
            "no answer with url: /pay?sig=s3cr3t",
            "no answer with Authorization: Bearer s3cr3t123456",
            "no answer \x1b[2J" + "x" * 100_000,
        ],
        ids=range(8),
    )
    def test_are_masked_and_short(self, flavour, words, monkeypatch):
        monkeypatch.setenv("SHOP_API_KEY", "s3cr3t-env")

        @flavour.verified()
        def pay(password):
            raise TimeoutError(words)

        with pytest.raises(InDoubt, match="TimeoutError: no answer") as raised:
            pay("s3cr3t-arg")
        text = str(raised.value)
        assert ("s3cr3t" in text, text.isprintable(), len(text) < 1000) == (False, True, True)


class TestStreams:
    def upload(self, flavour, read):
        stored, lost = [], [True]

        @flavour.verified(postcondition=lambda: bool(stored), settle=0, key=Key(ignore="source"))
        def upload(source):
            content = read(source)
            if lost and lost.pop():
                raise ConnectionResetError
            stored.append(content)

        return upload, stored

    @pytest.mark.parametrize("kind", [io.BytesIO, tempfile.NamedTemporaryFile])
    def test_a_file_is_rewound_to_where_it_was(self, flavour, kind):
        upload, stored = self.upload(flavour, lambda files: files["report"].read())
        with kind() as file:
            file.write(b"head, content")
            file.seek(6)
            upload({"report": file})
        assert stored == [b"content"]

    @pytest.mark.parametrize("source", [lambda: iter("ab"), lambda: (c for c in "ab")])
    def test_an_iterator_is_not_resent(self, flavour, source):
        upload, stored = self.upload(flavour, list)
        with pytest.raises(ConnectionResetError):
            upload(source())
        upload(source())
        assert stored == [["a", "b"]]

    def test_nor_is_a_file_that_was_closed(self, flavour):
        upload, stored = self.upload(flavour, lambda file: (file.read(), file.close()))
        with pytest.raises(ConnectionResetError):
            upload(io.BytesIO(b"content"))
        assert stored == []


class TestAnInterruption:
    @pytest.fixture
    def interrupt(self):
        def handler(*_):
            raise Declined("out of time")

        earlier = signal.signal(signal.SIGUSR1, handler)
        yield lambda: signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, earlier)

    def celerys(self):
        from billiard.exceptions import SoftTimeLimitExceeded

        raise SoftTimeLimitExceeded

    @pytest.mark.parametrize("source", ["a signal", "Celery"])
    def test_is_not_the_tools_own_error(self, flavour, interrupt, source, run):
        bank, stop = Bank(), interrupt if source == "a signal" else self.celerys
        charge = flavour.verified()(lambda: (bank.charge("A"), stop()))
        with pytest.raises(Exception, match=r"out of time|SoftTimeLimit"):
            charge()
        assert (run.calls[0].outcome, run.calls[0].effect) == ("aborted", "unknown")
        with pytest.raises(InDoubt):
            charge()
        assert len(bank.charges) == 1

    def test_nor_when_the_tool_rewords_it(self, interrupt):
        @verified
        def charge():
            try:
                interrupt()
            except Exception as error:
                raise RuntimeError("the charge failed") from error

        with pytest.raises(InDoubt):
            charge()

    def test_is_not_swallowed_by_a_check(self, interrupt):
        with pytest.raises(Declined):
            verified(postcondition=lambda result: interrupt())(lambda: "ok")()


def test_the_headers_in_an_errors_repr_are_not_quoted(run):
    said = "RequestInfo(method='POST', headers=<CIMultiDictProxy('X-Auth': 'hunter2')>)"

    @verified
    def charge():
        raise TimeoutError(said)

    with pytest.raises(InDoubt, match="method='POST'") as raised:
        charge()
    assert "hunter2" not in str(raised.value)
