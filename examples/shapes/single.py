"""A single agent with tools: it looks up an order, refunds one item and writes to the customer."""

import random

SUPPORT = "You are a shop's support agent. Look an order up before you act on it."


class Task:
    def __init__(self, seed):
        draw = random.Random(seed).randint
        self.order_id = f"ORD-{draw(100000, 999999)}"
        self.email = f"ines.moreau{draw(10, 99)}@example.com"
        self.items = [
            {"item_id": f"SKU-{draw(10000, 99999)}", "name": name, "price": draw(1500, 9000) / 100}
            for name in ("teapot", "kettle", "tray")
        ]
        self.refund_id = f"RF-{draw(100000, 999999)}"
        self.refunds, self.mails = [], []

    def work(self, model, verified):
        def get_order(order_id: str):
            """Get an order's items and its customer's address."""
            if order_id != self.order_id:
                raise ValueError(f"there is no order {order_id}")
            return {"order_id": order_id, "email": self.email, "items": self.items}

        def is_refunded(item_id, amount):
            return any(refund[:2] == (item_id, amount) for refund in self.refunds)

        @verified(postcondition=is_refunded, settle=0)
        def refund(order_id: str, item_id: str, amount: float, reason: str):
            """Refund one item of an order."""
            prices = {item["item_id"]: item["price"] for item in get_order(order_id)["items"]}
            if not 0 < amount <= prices.get(item_id, 0):
                raise ValueError(f"the order has no item {item_id} worth {amount}")
            self.refunds.append((item_id, amount, reason))
            return {"refund_id": self.refund_id}

        @verified(postcondition=lambda to, body: (to, body) in self.mails, settle=0)
        def send_email(to: str, body: str):
            """Write to a customer."""
            if to != self.email:
                raise ValueError(f"no customer has the address {to}")
            self.mails.append((to, body))
            return {"status": "sent"}

        request = (
            f"The kettle in order {self.order_id} arrived cracked. Refund it, email the customer"
            " the refund's id, and tell me that id."
        )
        return model.ask(SUPPORT, request, [get_order, refund, send_email])

    def is_right(self, answer):
        kettle = self.items[1]
        return (
            [refund[:2] for refund in self.refunds] == [(kettle["item_id"], kettle["price"])]
            and [self.refund_id in body for _, body in self.mails] == [True]
            and self.refund_id in answer
        )
