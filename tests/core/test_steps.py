"""Tools made of inner verified calls."""

import contextlib

import pytest

import trueact
from tests.support.bank import Bank, Declined
from trueact import ConfigError, InDoubt, PartlyApplied, Retry, Unknown, current


def orders(bank):
    return [charge.order for charge in bank.charges]


def two_steps(flavour, step, between=lambda: None, **options):
    @flavour.verified(kind="idempotent", **options)
    async def checkout(cart):
        first = await step.step("goods")
        between()
        return [first, await step.step("shipping")]

    return checkout


def failing_once(error):
    errors = [error]

    def fail():
        if errors:
            raise errors.pop()

    return fail


@pytest.fixture(params=["in a run", "with no run"])
def anywhere(request):
    with trueact.run() if request.param == "in a run" else contextlib.nullcontext():
        yield


@pytest.mark.usefixtures("anywhere")
class TestContinuing:
    def test_a_retry_continues_at_the_unfinished_step(self, flavour):
        bank = Bank()
        checkout = two_steps(flavour, bank.tool(flavour), failing_once(ConnectionResetError()))
        assert checkout("cart") == ["receipt-1", "receipt-2"]
        assert orders(bank) == ["goods", "shipping"]

    @pytest.mark.parametrize("error", [Declined(), KeyboardInterrupt()])
    def test_so_does_a_rerun(self, flavour, error):
        bank = Bank()
        checkout = two_steps(flavour, bank.tool(flavour), failing_once(error))
        with pytest.raises(type(error)):
            checkout("cart")
        assert checkout("cart") == ["receipt-1", "receipt-2"]

    def test_an_inner_trueact_error_is_not_retried(self, flavour):
        bank, entered = Bank("ok", "lost_reply"), []
        checkout = two_steps(flavour, bank.tool(flavour), lambda: entered.append(1))
        for tries in (1, 2):
            with pytest.raises(InDoubt):
                checkout("cart")
            assert len(entered) == tries
        assert orders(bank) == ["goods", "shipping"]

    def test_a_loop_may_charge_twice(self, flavour):
        bank, drop = Bank(), failing_once(TimeoutError())
        charge = bank.tool(flavour)

        @flavour.verified(kind="idempotent")
        async def instalments(count):
            for paid in range(count):
                await charge.step("a")
                if paid == 1:
                    drop()

        instalments(3)
        assert len({each.key for each in bank.charges}) == len(bank.charges) == 3

    def test_a_loop_that_retries_a_failed_step_does_not(self, flavour):
        bank, answers = Bank("lost_reply"), iter([Unknown()] * 3)
        charge = bank.tool(
            flavour, postcondition=lambda order: next(answers, None) or bank.find(order), settle=0
        )

        @flavour.verified(kind="idempotent")
        async def stubborn():
            while True:
                with contextlib.suppress(InDoubt):
                    return await charge.step("a")

        assert stubborn() == "receipt-1"

    def test_the_outer_key_can_be_passed_to_a_step(self, flavour):
        bank = Bank("ok", Declined())
        charge = bank.tool(flavour)

        @flavour.verified(kind="idempotent", no_effect=Declined)
        async def checkout():
            await charge.step("goods", memo=current().key)
            await charge.step("shipping")

        with pytest.raises(Declined):
            checkout()
        checkout()
        assert orders(bank) == ["goods", "shipping"]


def test_without_inner_protection_the_same_retry_duplicates(flavour, run):
    bank = Bank()
    unprotected = bank.tool(flavour, kind="read")
    two_steps(flavour, unprotected, failing_once(ConnectionResetError()))("cart")
    assert orders(bank) == ["goods", "goods", "shipping"]


def test_a_step_that_is_proven_absent_leaves_its_outer_call_no_doubt(flavour, run):
    step = Bank("lost_request").checked_tool(flavour, retry=Retry(attempts=1))
    with pytest.raises(TimeoutError):
        two_steps(flavour, step, retry=Retry(attempts=1))("cart")
    assert [call.effect for call in run.calls] == ["absent", "absent"]


def test_steps_belong_to_their_outer_call(flavour, run):
    bank = Bank()
    charge = bank.tool(flavour)
    checkout = two_steps(flavour, charge)
    assert checkout("one") == checkout("one")
    checkout("two")
    charge("goods")
    assert orders(bank) == ["goods", "shipping", "goods", "shipping", "goods"]


def test_a_business_key_ignores_the_outer_call(flavour, run):
    bank = Bank()
    checkout = two_steps(flavour, bank.tool(flavour, key="order"))
    assert checkout("one") == checkout("two")


def test_a_later_run_of_the_conversation_continues_and_then_starts_anew(flavour):
    bank = Bank("ok", Declined())
    checkout = two_steps(flavour, bank.tool(flavour))
    with trueact.run(conversation="chat") as first, pytest.raises(Declined):
        checkout("cart")
    assert first.calls[-1].effect == "partial"
    for total in (2, 4):
        with trueact.run(conversation="chat"):
            checkout("cart")
        assert len(bank.charges) == total


def test_an_outer_business_key_replays_without_entering(flavour):
    entered = []
    checkout = two_steps(flavour, Bank().tool(flavour), lambda: entered.append(1), key="cart")
    assert checkout("cart") == checkout("cart")
    assert entered == [1]


def test_undone_steps_run_again(flavour, run):
    bank = Bank()
    checkout = two_steps(flavour, bank.checked_tool(flavour))

    @flavour.verified(postcondition=lambda: True)
    def cancel():
        bank.refund("shipping")

    checkout("cart")
    cancel()
    assert checkout("cart") == ["receipt-1", "receipt-3"]


def test_a_steps_lost_result_is_not_the_outer_calls_success(flavour, run):
    @flavour.verified(postcondition=lambda: True)
    def create(name) -> dict:
        raise TimeoutError

    with pytest.raises(PartlyApplied, match="stopped partway"):
        two_steps(flavour, create)("cart")
    assert run.outcome == "silent"


@pytest.mark.parametrize("key", [None, "order"])
def test_re_entering_ones_own_claim_is_an_error(flavour, run, key):
    @flavour.verified(key=key, retry=Retry(deadline=5))
    async def charge(order):
        return await charge.step(order)

    with pytest.raises(ConfigError, match="inside its own call"):
        charge("a")


def test_recursion_with_other_arguments_is_fine(flavour, run):
    @flavour.verified(kind="idempotent")
    async def count_down(n):
        return n and n + await count_down.step(n - 1)

    assert count_down(3) == 6
