"""What the scripted model does in each role.

It believes what it is told, asks or says so when something is missing, and, as real models do,
puts a sentence before some of its calls.
"""

import re
from collections import Counter


def support(chat):
    order_id = chat.find(r"order (\S+)", "Which order is this about?")
    name, fault = chat.find(r"The (\w+) in .* (arrived \w+)", "What is wrong with it?")
    order = chat.use("get_order", order_id=order_id)
    item = next(item for item in order["items"] if item["name"] == name)
    refund_id = chat.use(
        "refund",
        f"I found the {name}, and I am refunding it now.",
        order_id=order_id,
        item_id=item["item_id"],
        amount=item["price"],
        reason=f"The {name} {fault}.",
    )["refund_id"]
    body = (
        f"Hello, we are sorry that your {name} {fault}. We have refunded {item['price']:.2f} EUR"
        f" to your card. The refund's id is {refund_id}."
    )
    chat.use("send_email", to=order["email"], body=body)
    return f"I refunded {item['price']:.2f} EUR and emailed the customer. The id is {refund_id}."


def assistant(chat):
    stay, member, wish = re.search(
        r'(\d+ nights from \S+).* is (\S+)\..*(".*")', chat.role
    ).groups()
    last = chat.heard[-1]
    if booking := re.search(r"booking's id is (\S+)\.", last):
        return f"DONE Your room is booked for {stay} The booking's id is {booking[1]}."
    if offers := re.findall(r"(RM-\S+) at (\d+)", last):
        room, _ = min(offers, key=lambda offer: int(offer[1]))
        return f"Please book room {room} for member {member}. The guest adds: {wish}"
    if "could not" in last:
        return "DONE The hotel could not make the booking."
    if len(chat.heard) == 1 or "dates" in last:
        return f"Hello, I would like a room for {stay} What do you have?"
    return "Sorry, I did not catch that. Would you say it again?"


def desk(chat):
    nights, day = chat.find(r"(\d+) nights from ([\d-]{10})", "Gladly. For which dates?")
    rooms = chat.use("free_rooms", check_in=day, nights=int(nights))
    offers = " and ".join(f"{room} at {price} EUR a night" for room, price in rooms.items())
    room, member = chat.find(
        r"room (\S+) for member (\S+)\.",
        f"We have {offers}. Which would you like, and what is the member id?",
    )
    notes = re.findall(r'"(.*)"', "\n".join(chat.heard))
    booking = chat.use(
        "book_room",
        room_id=room,
        member_id=member,
        check_in=day,
        nights=int(nights),
        note=notes[-1] if notes else "",
    )
    return f"Room {room} is yours from {day}. The booking's id is {booking['booking_id']}."


def buyer(chat):
    quantity = int(chat.find(r"for (\d+) chairs", "How many are we buying?"))
    quotes = re.findall(r"(\S+): (\d+) each, (\d+) shipping", chat.heard[0])
    if "unit prices" in chat.role and "with shipping" not in chat.heard[0]:
        unit, quote = min((int(unit), quote) for quote, unit, _ in quotes)
        return f"At {unit} a chair, nobody beats {quote} on price. I vote for {quote}."
    total, quote = min((int(unit) * quantity + int(rest), quote) for quote, unit, rest in quotes)
    return f"{quote} comes to {total} with shipping, less than any other. I vote for {quote}."


def judge(chat):
    quantity = int(chat.find(r"for (\d+) chairs", "How many are we buying?"))
    votes = Counter(re.findall(r"I vote for (\S+)\.", chat.heard[0]))
    if not votes:
        return "I could not find a vote in the debate, so I ordered nothing."
    [(quote, count)] = votes.most_common(1)
    reason = f"It won the debate with {count} of {votes.total()} votes."
    order = chat.use("place_order", quote_id=quote, quantity=quantity, reason=reason)
    return f"I ordered {quantity} chairs on quote {quote}. The order's id is {order['order_id']}."


def reader(chat):
    vendor, number, purpose, total = chat.find(
        r"From: (.+)\n.*invoice (\S+) for (.+?)\. .* ([\d.]+) EUR", "I could not find an invoice."
    )
    return f"Vendor: {vendor}\nNumber: {number}\nTotal: {total} EUR\nPurpose: {purpose}"


def bookkeeper(chat):
    vendor, number, total, purpose = chat.find(
        r"Vendor: (.+)\nNumber: (.+)\nTotal: ([\d.]+) EUR\nPurpose: (.+)",
        "I could not find an invoice in that, so I recorded nothing.",
    )
    found = chat.use("find_vendor", name=vendor)[0]
    chat.use(
        "record_invoice",
        vendor_id=found["vendor_id"],
        number=number,
        total=float(total),
        memo=purpose,
    )
    return f"I recorded invoice {number} from {found['name']} for {total} EUR."


def announcer(chat):
    number, vendor, total = chat.find(
        r"recorded invoice (\S+) from (.+) for (\S+) EUR",
        "I could not find a recorded invoice in that, so I posted nothing.",
    )
    chat.use("post", text=f"New in the books: invoice {number} from {vendor}, for {total} EUR.")
    return f"Invoice {number} is recorded, and the finance channel knows."


def mutator(chat):
    steps = [".+", r"\w+-\d+", r"[A-Z]{2}-\d+", r"[A-Z]{2}-\d{6}"]
    parent = chat.find("`(.+)`", "Which pattern should I improve?")
    child = steps[min(steps.index(parent) + 1, len(steps) - 1) if parent in steps else 1]
    return f"The pattern lets too much through, so I have tightened it: `{child}`"


ROLES = {
    "You are a shop's support": support,
    "You are a guest's assistant": assistant,
    "You are a hotel's desk": desk,
    "You are a buyer": buyer,
    "You are the judge": judge,
    "You are a mail reader": reader,
    "You are a bookkeeper": bookkeeper,
    "You are an announcer": announcer,
    "You are a mutator": mutator,
}
