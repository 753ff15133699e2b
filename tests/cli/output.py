import re


def table_in(printed):
    """The demo's rows, as `{name: (blind retries, Trueact)}`."""
    printed = printed.replace("|", " ")  # Rich's column rule where there is only ASCII.
    rows = re.findall(r"^([A-Z][a-z ]+?) {2,}(\d+)(?: of 40)? +(\d+)", printed, re.MULTILINE)
    return {name: (int(blind), int(verified)) for name, blind, verified in rows}


def assert_trueact_wins(printed):
    table = table_in(printed)
    for harm in ("Duplicates", "False successes", "Calls in doubt"):
        blind, verified = table[harm]
        assert blind > 0, printed
        assert verified == 0, printed
