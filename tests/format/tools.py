"""The tools that wrote format_1.sql. Their names and parameters are part of what it pins."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from trueact import Key, Retry, current, verified


@dataclass
class Receipt:
    amount: Decimal
    day: date


RECEIPT = Receipt(Decimal("9.50"), date(2026, 1, 2))


class Service:
    """Scripted: `faults` and `verdicts` are by order, and an order shows once it is requested."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.requests, self.faults, self.verdicts = [], {}, {}

    def send(self, order):
        self.requests.append((order, current().key))
        if order in self.faults:
            raise self.faults[order]
        return RECEIPT

    def look(self, order):
        return self.verdicts.get(order, order in dict(self.requests))


service = Service()
checked = {"postcondition": service.look, "settle": 0.01, "retry": Retry(1, deadline=1)}


@verified(**checked)
def charge_v1(order: str, amount: Decimal = Decimal(1), extras: dict | None = None) -> Receipt:
    return service.send(order)


@verified(key=Key(scope="conversation"))
def greet_v1(order: str) -> Receipt:
    return service.send(order)


@verified(key=Key("order", ignore="memo"))
def refund_v1(order: str, cents: int, memo: str = "") -> Receipt:
    return service.send(order)


@verified(kind="idempotent")
def checkout_v1(cart: str) -> list[Receipt]:
    return [charge_v1(f"{cart} item"), charge_v1(f"{cart} item"), charge_v1(f"{cart} postage")]


@verified
def close_v1(order: str) -> Receipt:
    return service.send(order)


@dataclass
class AccountV1:
    trueact_id: str

    @verified
    def charge_v1(self, order: str) -> Receipt:
        return service.send(order)
