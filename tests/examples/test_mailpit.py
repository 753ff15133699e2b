"""examples/mailpit_mail.py on a real Mailpit, counted in its mailbox."""

from collections import Counter

import httpx

from tests.examples.scripts import run_example
from tests.support import servers

SUBJECTS = {f"Receipt for order {n}" for n in range(50)}


def subjects_left_by(*arguments):
    with servers.mailpit() as mailpit:
        variables = {"MAILPIT_URL": mailpit.url, "MAILPIT_SMTP_PORT": str(mailpit.smtp_port)}
        printed = run_example("mailpit_mail.py", *arguments, **variables)
        mailbox = httpx.get(f"{mailpit.url}/api/v1/messages?limit=500", timeout=60, trust_env=False)
    subjects = Counter(message["Subject"] for message in mailbox.json()["messages"])
    assert printed.startswith(f"50 calls left {subjects.total()} emails")
    return subjects


def test_fifty_calls_leave_fifty_emails():
    assert subjects_left_by() == Counter(SUBJECTS)


def test_blind_retries_leave_more_although_they_keep_the_message_id():
    subjects = subjects_left_by("--blind")
    assert subjects.keys() == SUBJECTS
    assert subjects.total() > 50
