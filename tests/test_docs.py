"""The examples in the README and docs, run as they are written."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.bank import Bank

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])


def example(page, **given):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    names = {"__name__": page, **given}
    exec(code, names)
    return SimpleNamespace(**names)


class Payments:
    def __init__(self, fault):
        self.charges, self.fault = [], fault

    def list(self, order):
        return [charge for charge in self.charges if charge["order"] == order]

    def create(self, order, cents, reference):
        fault, self.fault = self.fault, None
        if fault != "lost request":
            self.charges.append({"id": "ch_1", "order": order, "reference": reference})
        if fault:
            raise TimeoutError
        return self.charges[-1]


@pytest.mark.parametrize("fault", [None, "lost reply", "lost request"])
def test_the_readme(fault):
    payments = Payments(fault)
    charge = example("README.md", payments=payments).charge
    assert charge("order-1", 500) == charge("order-1", 500) == "ch_1"
    assert len(payments.charges) == 1


def test_counting_before():
    replies = ["an older one"]

    def reply(ticket, text):
        replies.append(text)
        raise TimeoutError

    helpdesk = SimpleNamespace(replies=lambda ticket: replies, reply=reply)
    example("docs/postconditions.md", helpdesk=helpdesk).reply("7", "Hello")
    assert replies == ["an older one", "Hello"]


def test_steps():
    accounts, mails = Bank(), Bank(ValueError("mailbox full"))
    crm = SimpleNamespace(create=accounts.charge)
    mail = SimpleNamespace(send=lambda account, text: mails.charge(account))
    sign_up = example("docs/decorator.md", crm=crm, mail=mail).sign_up
    with pytest.raises(ValueError, match="mailbox full"):
        sign_up("ann@example.com")
    sign_up("ann@example.com")
    assert (len(accounts.charges), len(mails.charges)) == (1, 1)


def test_a_run():
    page = example("docs/identity.md", agent=SimpleNamespace(answer=lambda message: "Done."))
    assert (page.answer, page.run.outcome) == ("Done.", "success")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
