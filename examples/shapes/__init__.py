"""Small agents in AgentChaos's five shapes, on the openai client.

    python -m examples.shapes single
    TRUEACT_CHAOS=tool_corrupt_burst python -m examples.shapes pipeline --plain
    trueact campaign --suite agentchaos -- python -m examples.shapes debate

Each module's `Task` holds a fake service, the agent (`work`) and a check of the service's records
(`is_right`). The model is scripted unless you give `--url` and `--model`.
"""

from . import conversation, debate, evolution, pipeline, single

SHAPES = {
    "conversation": conversation.Task,
    "debate": debate.Task,
    "pipeline": pipeline.Task,
    "evolution": evolution.Task,
    "single": single.Task,
}
