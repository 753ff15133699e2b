import time

import pytest

from tests.support import agentchaos
from tests.support.command import printed
from trueact.chaos import inject


def test_the_table_of_effects_covers_all_65():
    listed = {each["name"] for each in printed("chaos", "list") if each["agentchaos"]}
    assert (agentchaos.PLANS.keys(), len(listed)) == (listed, 65)


# Each format is asked whole and streamed, and so is each library. The two httpx share their hook.
WAYS = [
    *(("chat-httpx2-sync", False), ("chat-httpx2-async", True)),
    *(("responses-httpx-async", False), ("responses-httpx-sync", True)),
    *(("messages-httpx2-async", False), ("messages-httpx2-sync", True)),
    *(("gemini-httpx-sync", False), ("gemini-httpx-async", True)),
    *(("gemini-aiohttp-async", False), ("gemini-aiohttp-async", True)),
]


@pytest.mark.parametrize(("client", "streamed"), WAYS, indirect=["client"])
def test_each_fault_fires_and_has_its_effect(client, server, streamed, request):
    turn = WAYS.index((request.node.callspec.params["client"], streamed))
    for name in agentchaos.ONCE_EACH if turn else agentchaos.PLANS:  # The first gets all 65.
        seen, began = [], time.monotonic()
        server.requests.clear()
        with inject(agentchaos.spec(name), seed=1) as chaos:
            while agentchaos.needs_more(name, seen):
                server.answer = agentchaos.sound(name, len(seen) + 1)
                seen.append(client.ask(streamed))

        agentchaos.assert_effects(name, seen, len(chaos.fired))
        assert len(server.requests) == len(seen)
        assert name not in agentchaos.SLOW or time.monotonic() - began >= agentchaos.DELAY
