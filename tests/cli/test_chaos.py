import json

from typer.testing import CliRunner

from trueact.chaos._spec import parse
from trueact.cli import app


def test_every_listed_name_is_a_spec():
    faults = json.loads(CliRunner().invoke(app, ["chaos", "list", "--json"]).stdout)
    table = CliRunner().invoke(app, ["chaos", "list"]).stdout
    names = [fault["name"] for fault in faults]
    assert [line.split()[0] for line in table.splitlines()[1:]] == names
    assert {"lost_reply", "medium", "llm_truncate_burst", "http_429", "user_dates"} <= set(names)
    assert sum(fault["agentchaos"] for fault in faults) == 65
    for fault in faults:
        assert fault["description"]
        for option in fault["options"]:
            assert parse(f"{fault['name']}:{option}=1")
