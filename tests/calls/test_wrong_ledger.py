import pytest

import trueact
from tests.cli.test_calls import invoke


@pytest.mark.parametrize("url", ["postgres", "valkey"], indirect=True)
def test_a_database_with_no_ledger_is_refused_and_given_none(url):
    for words in ("calls list", "pause pay --force", "calls verify --app json"):
        assert "holds no ledger" in invoke(*words.split(), "--ledger", url, status=2)
    with trueact.run():
        trueact.verified(name="first_call")(lambda: None)()
    assert invoke("calls", "list", "--ledger", url) == "No unresolved calls.\n"
