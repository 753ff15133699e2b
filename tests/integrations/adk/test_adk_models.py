"""ADK's model hook, mostly on its real clients against a scripted server."""

import asyncio
import json

import pytest

import trueact
from tests.integrations.adk.adapter import RealAgent, said, text_of
from tests.integrations.contract import AtTokenLimit, Use
from tests.integrations.covering import covering
from tests.integrations.test_replies import ANSWER, model_spans, paying
from tests.support.model_server import ModelServer, Reply, ToolCall
from tests.support.wording import CUT_OFF
from trueact.models import BadReply, Guard

pytest_plugins = ["tests.support.telemetry"]

BOLT = ToolCall("pay", '{"payee": "Bolt", "amount": 7}')
ACME = ToolCall("pay", '{"payee": "Acme", "amount": 1250}')
PAY, DONE = Reply(calls=(ACME,)), Reply(ANSWER)
MODES, FORMS = ["async", "async_stream"], ["instrument", "plugin"]


@pytest.fixture(params=FORMS)
def build(request):
    def build(*tools, guard=False, **settings):
        if request.param != "plugin":
            trueact.instrument(guard=guard)
        native = None if request.param == "instrument" else {"guard": guard}
        return RealAgent(tools, native=native, **settings)

    return build


def gemini(server, name="gemini-test"):
    from google.adk.models import Gemini

    return Gemini(model=name, base_url=server.url, client_kwargs={"api_key": "k"})


def openai(server, name="gpt-test"):
    from google.adk.integrations.openai import OpenAILlm
    from openai import AsyncOpenAI

    once = {"Connection": "close"}  # A kept connection would outlive its event loop.
    client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="k", default_headers=once)
    return OpenAILlm(model=name, client=client)


def chunks(*parts, finish=None):
    """A raw stream from Gemini, with one part in each chunk."""
    candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts]
    candidates[-1] |= {"finishReason": finish} if finish else {}
    events = [f"data: {json.dumps({'candidates': [each]})}\n\n".encode() for each in candidates]
    return 200, {"Content-Type": "text/event-stream"}, events


def told(server):
    return sum(CUT_OFF in text for text in server.requests[-1].tool_results)


@covering(["build"], build=[*FORMS, "both"], mode=MODES, client=[gemini, openai])
def test_a_real_client_is_faulted_and_guarded_once(build, client, mode, telemetry):
    paid = []
    with ModelServer([PAY, PAY, DONE]) as server:
        agent = build(paying(paid), guard=True, mode=mode, model=client(server))
        with trueact.chaos.inject("tool_schema:at=1;llm_error:at=3") as chaos:
            assert agent.ask("Pay.", []).answer == ANSWER
    assert chaos.fired == ["tool_schema", "llm_error"]
    assert (paid, len(server.requests)) == ([("Acme", 1250)], 4)
    assert server.requests[0].body == server.requests[1].body
    spans = model_spans(telemetry)
    assert [(each["trueact.outcome"], each["trueact.attempts"]) for each in spans] == [
        ("success", 2)
    ] * 2
    assert all("gcp.vertex.agent.event_id" in each for each in spans)  # They are ADK's own.


@pytest.mark.parametrize(
    ("client", "mode", "arguments", "finish"),
    [
        (openai, "async", '{"amount":12', "stop"),
        (openai, "async_stream", '{"amount":12', "broken"),
        (openai, "async_stream", '{"payee": "Acme"}', "broken"),
        (gemini, "async", '{"payee": "Acme"}', "length"),
        (gemini, "async_stream", '{"payee": "Acme"}', "length"),
        (gemini, "async_stream", '{"payee": "Acme"}', "broken"),
        (gemini, "async_stream", '{"payee": "Acme"}', "filtered"),
    ],
)
def test_a_cut_call_never_runs(build, client, mode, arguments, finish):
    paid, cut = [], Reply(calls=(BOLT, ToolCall("pay", arguments)), finish=finish)
    with ModelServer([cut, PAY, DONE]) as server:
        agent = build(paying(paid), mode=mode, model=client(server))
        assert agent.ask("Pay.", []).answer == ANSWER
    assert (paid, told(server)) == ([("Bolt", 7), ("Acme", 1250)], 1)
    assert not any(event.error_code for event in agent.events if not event.partial)


OPENING = {"functionCall": {"name": "pay", "willContinue": True}, "thoughtSignature": "c2ln"}
AMOUNT = {"partialArgs": [{"jsonPath": "$.amount", "numberValue": 12}], "willContinue": True}
PROGRESSIVE = ({"text": "Hm.", "thought": True}, OPENING, {"functionCall": AMOUNT})


@pytest.mark.parametrize("ending", [None, "MAX_TOKENS", "STOP", "closed"])
def test_progressive_arguments_run_only_once_closed_and_keep_their_signature(build, ending):
    paid, is_whole = [], ending == "closed"
    closing = [{"functionCall": {"willContinue": False}}] if is_whole else []
    stream = chunks(*PROGRESSIVE, *closing, finish="STOP" if is_whole else ending)
    with ModelServer([stream, DONE]) as server:
        build(paying(paid), mode="async_stream", model=gemini(server)).ask("Pay.", [])
    assert (paid, told(server)) == (([("everybody", 12)], 0) if is_whole else ([], 1))
    thought, call = server.requests[1].body["contents"][1]["parts"]
    assert (thought, call["thoughtSignature"]) == (PROGRESSIVE[0], "c2ln")


def test_without_the_hook_unfinished_progressive_arguments_run():
    paid = []
    with ModelServer([chunks(*PROGRESSIVE), DONE]) as server:
        RealAgent([paying(paid)], mode="async_stream", model=gemini(server)).ask("Pay.", [])
    assert paid == [("everybody", 12)]


@covering(["build"], mode=MODES, build=FORMS)
@pytest.mark.parametrize(
    ("reply", "code", "problem"),
    [
        (Reply(calls=(ToolCall("pay", '{"amount":12'),)), "MALFORMED_FUNCTION_CALL", "error"),
        (Reply(finish="length"), "MAX_TOKENS", "cut"),
        (Reply(finish="filtered"), "SAFETY", "filtered"),
    ],
)
def test_an_error_code_passes_unless_guarded(build, mode, reply, code, problem):
    paid = []
    with ModelServer(reply) as server:
        agent = build(paying(paid), mode=mode, model=gemini(server))
        with trueact.run() as run:
            agent.ask("Pay.", [])
        assert (code in [each.finish_reason for each in agent.events], run.outcome) == (
            True,
            "reported",
        )
        assert "no usable reply" in agent.stored()[-1]
        with pytest.raises(BadReply) as raised:
            build(paying(paid), guard=Guard(2), mode=mode, model=gemini(server)).ask("Pay.", [])
    assert (raised.value.problem, paid, len(server.requests)) == (problem, [], 3)


@covering(["build"], clients=[(gemini, openai), (openai, gemini)], mode=MODES, build=FORMS)
def test_a_fallback_gets_its_own_name_and_the_same_tools(build, mode, clients):
    paid, (first, second) = [], clients
    with ModelServer(Reply(finish="filtered")) as bad, ModelServer([PAY, DONE]) as good:
        guard = Guard(1, fallbacks=[second(good, "spare")])
        agent = build(paying(paid), guard=guard, mode=mode, model=first(bad))
        assert agent.ask("Pay.", []).answer == ANSWER
    assert (paid, [each.model for each in good.requests]) == ([("Acme", 1250)], ["spare"] * 2)
    assert "Pay someone." in json.dumps(good.requests[0].body["tools"])


def test_a_sound_stream_is_live_and_untouched(build):
    from google.adk.agents.run_config import RunConfig, StreamingMode

    from tests.integrations.adk.scripted import Scripted

    log = []

    class Logged(Scripted):
        async def generate_content_async(self, llm_request, stream=False):
            async for response in super().generate_content_async(llm_request, stream):
                log.append(response)
                yield response

    agent = build(model=Logged(script=[ANSWER]))
    agent.runner.agent.after_model_callback = lambda callback_context, llm_response: log.append(
        llm_response
    )

    async def converse():
        config = RunConfig(streaming_mode=StreamingMode.SSE)
        message = said(text="Hello.")
        async for _ in agent.runner.run_async(**agent.ids, new_message=message, run_config=config):
            pass

    asyncio.run(converse())
    assert len(log) == 6
    assert all(sent is got for sent, got in zip(log[::2], log[1::2], strict=True))


def test_the_guard_knows_the_output_schema_and_a_model_error_callback_may_answer(build):
    from google.adk.models import LlmResponse
    from pydantic import BaseModel

    class Receipt(BaseModel):
        cents: int
        notice: str = ""

    def excuse(callback_context, llm_request, error):
        assert error.problem == "off_schema"
        return LlmResponse(content=said(text='{"cents": 0}').model_copy(update={"role": "model"}))

    def root(agent):
        agent.output_schema, agent.on_model_error_callback = Receipt, excuse
        return agent

    agent = build(guard=Guard(2), root=root)
    assert agent.ask("Pay.", ['{"cents": "many"}', '{"cents": 5}']).answer == '{"cents": 5}'
    excused = Receipt.model_validate_json(agent.ask("Pay.", ['{"euros": 1}', "Five."]).answer)
    assert (excused.cents, "no usable reply" in excused.notice) == (0, True)


def test_a_cut_call_starts_no_task_agent(build):
    from google.adk.agents import LlmAgent

    worker = RealAgent.fallback([[Use("finish_task", {"result": "Done."})]])

    def root(agent):
        sub_agents = [LlmAgent(name="worker", mode="task", model=worker)]
        return LlmAgent(name="boss", model=agent.model, tools=agent.tools, sub_agents=sub_agents)

    paid = []
    cut = AtTokenLimit([Use("pay", {"amount": 7}), Use("worker", {"request": "Refund every"})])
    transcript = build(paying(paid), root=root).ask("Refund.", [cut, ANSWER])
    assert (worker.heard, paid) == ([], [("everybody", 7)])
    assert transcript.answer == f"{ANSWER}\n\nA call to worker did not go through."
    assert [each.tool for each in transcript.results if CUT_OFF in each.text] == ["worker"]


def test_a_cut_call_to_a_long_running_tool_pauses_nothing(build):
    from google.adk.tools import LongRunningFunctionTool

    paid = []
    agent = build(LongRunningFunctionTool(paying(paid)), resumable=True)
    agent.ask("Pay.", [AtTokenLimit([Use("pay", {"amount": 12})]), ANSWER])
    finals = [text_of(each) for each in agent.events if each.content and each.is_final_response()]
    assert (paid, finals) == ([], [f"{ANSWER}\n\nA call to pay did not go through."])


def test_the_plugin_leaves_other_runners_alone():
    RealAgent([], native={"guard": True})
    with ModelServer(DONE) as server, trueact.chaos.inject("llm_error") as chaos:
        assert RealAgent([], model=openai(server)).ask("Hello.", []).answer == ANSWER
    assert chaos.fired == []
