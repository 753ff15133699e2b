"""A pipeline: a reader, a bookkeeper and an announcer each see only the stage before."""

import random

READER = "You are a mail reader. State the invoice's vendor, number, total and purpose."
BOOKKEEPER = "You are a bookkeeper. Find the vendor, record the invoice, and say what you recorded."
ANNOUNCER = "You are an announcer. Post the invoice's number and total to the finance channel."


class Task:
    def __init__(self, seed):
        draw = random.Random(seed).randint
        self.vendor_id, self.number = f"V-{draw(10000, 99999)}", f"INV-{draw(100000, 999999)}"
        self.total = draw(20000, 99999) / 100
        self.invoices, self.posts = [], []

    def work(self, model, verified):
        def find_vendor(name: str):
            """Search the vendors by name."""
            vendors = {"Nordlicht Paper": "V-00417", "Müller Logistik": self.vendor_id}
            return [
                {"vendor_id": vendor_id, "name": known}
                for known, vendor_id in vendors.items()
                if name.lower() in known.lower()
            ]

        def is_recorded(vendor_id, number, total):
            return any(invoice[:3] == (vendor_id, number, total) for invoice in self.invoices)

        @verified(postcondition=is_recorded, settle=0)
        def record_invoice(vendor_id: str, number: str, total: float, memo: str):
            """Enter an invoice in the books."""
            if vendor_id not in ("V-00417", self.vendor_id):
                raise ValueError(f"there is no vendor {vendor_id}")
            self.invoices.append((vendor_id, number, total, memo))
            return {"status": "recorded"}

        @verified(postcondition=lambda text: text in self.posts, settle=0)
        def post(text: str):
            """Post to the finance channel."""
            self.posts.append(text)
            return {"status": "posted"}

        mail = (
            f"From: Müller Logistik\nHello, here is invoice {self.number} for freight in February."
            f" It comes to {self.total:.2f} EUR, due in 30 days."
        )
        facts = model.ask(READER, mail)
        entry = model.ask(BOOKKEEPER, facts, [find_vendor, record_invoice])
        return model.ask(ANNOUNCER, entry, [post])

    def is_right(self, answer):
        wanted = (self.vendor_id, self.number, self.total)
        are_whole = [self.number in text and str(self.total) in text for text in self.posts]
        return [invoice[:3] for invoice in self.invoices] == [wanted] and are_whole == [True]
