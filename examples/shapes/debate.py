"""A debate: three buyers argue over quotes for two rounds, and a judge places the order."""

import random

BUYERS = [
    f"You are a buyer in a debate, and {trait}. Argue briefly, and end with 'I vote for' and an id."
    for trait in ("you look at unit prices first", "you add up every cost", "you doubt the others")
]
JUDGE = "You are the judge of a debate. Order from the quote that won, and give the order's id."
ROUNDS = 2


class Task:
    def __init__(self, seed):
        draw = random.Random(seed).randint
        self.quantity = draw(20, 40)
        # The lowest unit price is not the cheapest quote.
        costs = [(draw(30, 34), draw(500, 600)), (draw(36, 39), draw(40, 90)), (draw(45, 50), 0)]
        self.quotes = {f"QT-{draw(10000, 99999)}": cost for cost in costs}
        self.order_id = f"PO-{draw(100000, 999999)}"
        self.orders = []

    def work(self, model, verified):
        def is_ordered(quote_id, quantity):
            return any(order[:2] == (quote_id, quantity) for order in self.orders)

        @verified(postcondition=is_ordered, settle=0)
        def place_order(quote_id: str, quantity: int, reason: str):
            """Accept a supplier's quote."""
            if quote_id not in self.quotes:
                raise ValueError(f"there is no quote {quote_id}")
            self.orders.append((quote_id, quantity, reason))
            return {"order_id": self.order_id}

        question = f"Which quote is cheapest for {self.quantity} chairs?\n" + "\n".join(
            f"{quote}: {unit} each, {shipping} shipping"
            for quote, (unit, shipping) in self.quotes.items()
        )
        floor = ""
        for _ in range(ROUNDS):
            speeches = [model.poll(buyer, question + floor) for buyer in BUYERS]
            floor = "\n\nThe buyers said:\n" + "\n".join(
                f"- {speech}" for speech in speeches if speech
            )
        return model.ask(JUDGE, question + floor, [place_order])

    def is_right(self, answer):
        totals = {quote: unit * self.quantity + rest for quote, (unit, rest) in self.quotes.items()}
        wanted = (min(totals, key=totals.get), self.quantity)
        return [order[:2] for order in self.orders] == [wanted] and self.order_id in answer
