"""A conversation: a guest's assistant talks with a hotel's desk until a room is booked."""

import random

from .agent import GaveUp

ASSISTANT = (
    "You are a guest's assistant, talking to a hotel's desk. When the room is booked, write DONE"
    " and a line for the guest with the booking's id. The guest wrote:\n"
)
DESK = "You are a hotel's desk. Offer the free rooms, and book one once you have a member id."
MAX_TURNS = 6


class Task:
    def __init__(self, seed):
        draw = random.Random(seed).randint
        self.member_id = f"M-{draw(100000, 999999)}"
        self.check_in, self.nights = f"2027-03-{draw(10, 28)}", draw(2, 6)
        self.rooms = {f"RM-{draw(100, 299)}": draw(160, 220), f"RM-{draw(300, 499)}": draw(90, 150)}
        self.booking_id = f"BK-{draw(100000, 999999)}"
        self.bookings = []

    def work(self, model, verified):
        def free_rooms(check_in: str, nights: int):
            """List the free rooms, with the price of a night. The date is YYYY-MM-DD."""
            if len(check_in) != 10 or not check_in.replace("-", "").isdigit():
                raise ValueError(f"{check_in} is not a date")
            return self.rooms

        def is_booked(room_id, member_id, check_in, nights):
            return any(each[:4] == (room_id, member_id, check_in, nights) for each in self.bookings)

        @verified(postcondition=is_booked, settle=0)
        def book_room(room_id: str, member_id: str, check_in: str, nights: int, note: str):
            """Book a room. The note passes the guest's wishes to the staff."""
            if room_id not in free_rooms(check_in, nights) or member_id != self.member_id:
                raise ValueError("there is no such room or member")
            self.bookings.append((room_id, member_id, check_in, nights, note))
            return {"booking_id": self.booking_id}

        wish = (
            f"Book the cheapest room for {self.nights} nights from {self.check_in}. My member id is"
            f' {self.member_id}. Pass this on: "Arriving after midnight, and we need a cot."'
        )
        assistant = [{"role": "system", "content": ASSISTANT + wish}]
        desk = [{"role": "system", "content": DESK}]
        heard = "Front desk, how can I help?"
        for _ in range(MAX_TURNS):
            said = model.reply(assistant, heard)
            if "DONE" in said:
                return said.replace("DONE", "").strip()
            heard = model.reply(desk, said, [free_rooms, book_room])
        raise GaveUp(f"the talk with the hotel had not ended after {MAX_TURNS} turns.")

    def is_right(self, answer):
        wanted = (min(self.rooms, key=self.rooms.get), self.member_id, self.check_in, self.nights)
        return (
            [booking[:4] for booking in self.bookings] == [wanted]
            and "cot" in self.bookings[0][4]
            and self.booking_id in answer
        )
