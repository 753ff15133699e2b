import pytest

from trueact._values.deeds import deed


@pytest.mark.parametrize(
    ("name", "does"),
    [
        ("get_terms_and_conditions", "read"),
        ("search_and_list", "read"),
        ("check_inventory", "read"),
        ("transfer_to_human_agents", "read"),
        ("get_or_create_user", "make"),
        ("transfer_to_savings", "send"),
        ("fetch_and_store", None),
        ("check_in_guest", None),
        ("check_out", None),
    ],
)
def test_a_name_passes_for_a_read_only_if_it_says_nothing_else(name, does):
    assert deed(name) == does
