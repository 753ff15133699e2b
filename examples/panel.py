"""Three scripted reviewers guard a refund, and a person settles the one that splits them."""

import trueact
from trueact.consensus import Panel, Vote, find_reviews, resolve_review

trueact.configure(ledger="memory://")
paid: list[str] = []


def reviewer(limit: int):
    def judge(asked) -> str:  # A real one would put `asked` to a model.
        is_due = asked["arguments"]["amount"] <= limit
        return f"Answer: {'yes' if is_due else 'no'}, Confidence: 0.8"

    return judge


def yes_man(asked) -> Vote:
    return Vote("yes_man", "yes", 1.0)


panel = Panel({"strict": reviewer(50), "lenient": reviewer(500), "liar": yes_man}, min_margin=0.5)


@trueact.verified(precondition=panel.approves("Is this refund due?"), key="order")
def refund(order: str, amount: int) -> str:
    paid.append(order)
    return f"Refunded {amount} on {order}."


print(refund("order-1", 20))
try:
    refund("order-2", 300)
except trueact.Refused as refusal:
    print(refusal)

[review] = find_reviews()  # Or `trueact reviews list`, with a ledger on disk.
panel.learn(resolve_review(review.id, "yes", reason="The parcel was lost."))
print(refund("order-2", 300))
print("Paid:", paid)
