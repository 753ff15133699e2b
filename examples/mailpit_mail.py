"""Send 50 emails to your own Mailpit, through a proxy that loses every third "250 OK".

    pip install httpx
    mailpit --listen 127.0.0.1:8025 --smtp 127.0.0.1:1025 &
    python examples/mailpit_mail.py           # leaves 50
    python examples/mailpit_mail.py --blind   # leaves more

For other addresses, set MAILPIT_URL and MAILPIT_SMTP_PORT.
"""

import contextlib
import os
import smtplib
import sys
import uuid
from email.message import EmailMessage

import httpx
from lossy_proxy import lossy_proxy

import trueact
from trueact import current, verified

mailpit = httpx.Client(base_url=os.environ.get("MAILPIT_URL", "http://127.0.0.1:8025"), timeout=30)


def was_delivered() -> bool:
    return count(f"message-id:{current().key}@example.com") > 0


# SMTP does not deduplicate on Message-ID, but the id lets us look for this very message.
@verified(postcondition=was_delivered, settle=10)
def send_mail(port: int, to: str, subject: str) -> None:
    send(port, to, subject, message_id=current().key)


def send_mail_blindly(port: int, to: str, subject: str) -> None:
    message_id = str(uuid.uuid4())
    with contextlib.suppress(smtplib.SMTPServerDisconnected):
        return send(port, to, subject, message_id)
    return send(port, to, subject, message_id)


def send(port: int, to: str, subject: str, message_id: str) -> None:
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "shop@example.com", to, subject
    message["Message-ID"] = f"<{message_id}@example.com>"
    message.set_content("Thank you for your order.")
    with smtplib.SMTP("127.0.0.1", port, local_hostname="localhost", timeout=30) as smtp:
        smtp.send_message(message)


def count(query: str) -> int:
    found = mailpit.get("/api/v1/search", params={"query": query})
    return found.raise_for_status().json()["messages_count"]


def main() -> None:
    tool = send_mail_blindly if "--blind" in sys.argv else send_mail
    to = f"customer-{uuid.uuid4().hex[:8]}@example.com"
    smtp_port = int(os.environ.get("MAILPIT_SMTP_PORT", "1025"))
    mailpit.get("/readyz").raise_for_status()

    end_of_message = b"\r\n.\r\n"
    with lossy_proxy(mailpit.base_url.host, smtp_port, end_of_message) as port, trueact.run():
        for order in range(50):
            tool(port, to, f"Receipt for order {order}")
    print(f"50 calls left {count(f'to:{to}')} emails for {to}")


if __name__ == "__main__":
    try:
        main()
    except httpx.HTTPError as error:
        sys.exit(f"{error}\nCheck that Mailpit is running, and MAILPIT_URL.")
