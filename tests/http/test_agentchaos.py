import time

import pytest

from tests.support import agentchaos
from trueact.chaos import inject
from trueact.chaos._faults import AGENTCHAOS


def test_the_table_of_effects_covers_all_65():
    assert agentchaos.PLANS.keys() == AGENTCHAOS.keys()
    assert len(AGENTCHAOS) == 65


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_each_fault_fires_and_has_its_effect(client, server, streamed):
    for name in AGENTCHAOS:
        seen, began = [], time.monotonic()
        server.requests.clear()
        with inject(agentchaos.spec(name), seed=1) as chaos:
            while agentchaos.needs_more(name, seen):
                server.answer = agentchaos.sound(name, len(seen) + 1)
                seen.append(client.ask(streamed))

        agentchaos.assert_effects(name, seen, len(chaos.fired))
        assert len(server.requests) == len(seen)
        assert name not in agentchaos.SLOW or time.monotonic() - began >= agentchaos.DELAY
