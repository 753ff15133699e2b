"""A scripted agent that looks an order up, refunds it and mails the customer."""

import contextlib

import trueact
from trueact import Retry, verified


def agent(postcondition=False, settle=None, lookup="write", disclose=False, retry=None):
    """Make a function that is true if the shop's own records show one refund and one mail."""
    refunds, mails = [], []

    def protect(name, records):
        check = (lambda: bool(records)) if postcondition else None
        return verified(name=name, postcondition=check, settle=settle, retry=retry or Retry())

    @verified(name="get_order", kind=lookup)
    def get_order(order: str) -> str:
        return order

    @protect("refund", refunds)
    def refund(order: str) -> None:
        refunds.append(order)

    @protect("send_mail", mails)
    def send_mail(order: str) -> None:
        mails.append(order)

    def support():
        refunds.clear()
        mails.clear()
        with trueact.run() as run:
            with contextlib.suppress(Exception):
                order = get_order("7")
                refund(order)
                send_mail(order)
            if disclose:
                run.notice()
        return refunds == mails == ["7"]

    return support
