"""A simulated airline that answers as a recording did, and the tools that write to it."""

import json

from trueact import Policy

SETTLE = 0.02


class Airline:
    """`answer` is the recorded result of the next request. Errors change nothing."""

    def __init__(self):
        self.answer = None
        self.requests, self.effects = [], []
        self.reservations, self.certificates = {}, []

    def request(self, tool, arguments):
        self.requests.append((tool, arguments))
        if not is_error(self.answer):
            self.effects.append((tool, arguments))
            if tool == "send_certificate":
                self.certificates.append(arguments)
            else:
                number = json.loads(self.answer)["reservation_id"]
                reservation = self.reservations.setdefault(number, {"status": "active"})
                reservation |= {"status": "cancelled"} if tool.startswith("cancel") else arguments
        return self.answer

    def holds(self, tool, arguments):
        if tool == "send_certificate":
            return arguments in self.certificates
        if tool == "book_reservation":
            wanted = {**arguments, "status": "active"}
            return any(wanted.items() <= each.items() for each in self.reservations.values())
        wanted = {"status": "cancelled"} if tool == "cancel_reservation" else arguments
        return wanted.items() <= self.reservations.get(arguments["reservation_id"], {}).items()

    def tool(self, name, protect):
        """The tool `name`, as `protect(policy)` decorates it. It takes the model's arguments."""

        def write(arguments: dict) -> str:
            return self.request(name, arguments)

        def is_there(arguments):
            return self.holds(name, arguments)

        policy = Policy(name=name, postcondition=is_there, settle=SETTLE, failed=is_error)
        return protect(policy)(write)


def is_error(result):
    return result.startswith("Error")
