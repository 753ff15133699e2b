"""The shop's own records."""

import json
import sys


class Books:
    def __init__(self, folder):
        self.folder = folder

    def stall(self):
        """The command that starts `stall.py` on these books."""
        return [sys.executable, "-S", __file__.replace("books.py", "stall.py"), str(self.folder)]

    def charge(self, order):
        receipt = f"receipt-{len(self.charges(order)) + 1}"
        self.write("charges", order=order, receipt=receipt)
        return receipt

    def charges(self, order):
        return [each["receipt"] for each in self._read("charges", order)]

    def requests(self, order):
        """The `_meta` of each."""
        return [each["meta"] for each in self._read("requests", order)]

    def keys(self, order):
        return [meta.get("trueact/key") for meta in self.requests(order)]

    def write(self, book, **entry):
        with (self.folder / book).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _read(self, book, order):
        path = self.folder / book
        entries = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return [each for each in entries if each["order"] == order]
