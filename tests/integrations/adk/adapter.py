import asyncio
import copy
import functools
import json
import sys
import uuid

from opentelemetry import trace

from tests.integrations.contract import COLLEAGUE, Agent, Transcript, Use
from tests.support.model_server import Reply, ToolCall
from trueact._core.patches import version_of
from trueact._runtime.runtimes import drive

IS_OLD = (version_of("google-adk") or (2,)) < (2,)


class RealAgent(Agent):
    # `Runner.run` of ADK 1 swallows exceptions.
    modes = ("async", "async_stream") if IS_OLD else ("async", "sync", "async_stream")
    abilities = frozenset(
        {"approval", "conversation", "sub_agent", "context", "history", "structured"}
        | {"interjection", "hand_off", "control_flow", "state", "question"}
    )
    has_model_hook = True

    def __init__(
        self,
        tools,
        *,
        mode="async",
        conversation="chat",
        native=None,
        gated=(),
        delegate=False,
        output=None,
        colleague=False,
        root=None,
        app="shop",
        user="ada",
        resumable=False,
        plugins=(),
        model=None,
    ):
        """Beyond the contract, `root` makes the app's root out of the agent that has the tools,
        and `model` takes the place of the scripted one.
        """
        from google.adk.agents import LlmAgent
        from google.adk.apps import App, ResumabilityConfig
        from google.adk.runners import Runner
        from google.adk.sessions import InMemorySessionService
        from google.adk.tools import AgentTool, FunctionTool

        from tests.integrations.adk.scripted import Scripted
        from trueact_adk import TrueactPlugin

        renew_tracer(trace.get_tracer_provider())
        _allow_whole_defaults()
        self.mode, self.model, self.boss = mode, Scripted(), Scripted()
        self.delegate, self.output, self.events, self.replies = delegate, output, [], []
        self.ids = {"user_id": user, "session_id": conversation}
        tools = [
            FunctionTool(tool, require_confirmation=True)
            if getattr(tool, "__name__", None) in gated
            else tool
            for tool in tools
        ]
        agent = LlmAgent(
            name="clerk",
            model=model or self.model,
            tools=tools,
            after_model_callback=self._note,
            output_schema=output,
            sub_agents=[LlmAgent(name="colleague", model=Scripted(script=[COLLEAGUE]))] * colleague,
        )
        if delegate:
            agent = LlmAgent(name="boss", model=self.boss, tools=[AgentTool(agent)])
        app = App(
            name=app,
            root_agent=agent if root is None else root(agent),
            plugins=[*plugins, *([] if native is None else [TrueactPlugin(**native)])],
            resumability_config=ResumabilityConfig(is_resumable=resumable),
        )
        self.runner = Runner(
            app=app, session_service=InMemorySessionService(), auto_create_session=True
        )

    def session(self):
        return drive(
            self.runner.session_service.get_session(app_name=self.runner.app_name, **self.ids)
        )

    def stored(self):
        texts = (
            text_of(event) + "".join(str(each.response) for each in event.get_function_responses())
            for event in self.session().events
        )
        return list(filter(None, texts))

    def state(self):
        return self.session().state.get("credit")

    def ask(self, message, script):
        if self.delegate:
            self.boss.script = [[Use("clerk", {"request": message})], script[-1]]
        given = {"state_delta": self.given} if self.given else {}
        return self.send(script, new_message=said(text=message), **given)

    def approve(self, script, confirmed=True):
        return self._confirm(script, lambda arguments: confirmed)

    def decide(self, script, answers):
        return self._confirm(script, lambda arguments: answers[arguments["invoice"]])

    def _confirm(self, script, answer):
        message = said(text="")
        message.parts = [
            said(function_response={"id": call.id, "name": call.name, "response": reply}).parts[0]
            for event in self.events
            for call in event.get_function_calls()
            if call.name == "adk_request_confirmation"
            for reply in [{"confirmed": answer(call.args["originalFunctionCall"]["args"])}]
        ]
        return self.send(script, new_message=message)

    def save(self):
        service = self.runner.session_service
        kept, events = copy.deepcopy(service.sessions), self.events

        def restore():
            service.sessions, self.events = copy.deepcopy(kept), events

        return restore

    async def work(self, script):
        self.model.script, self.model.shown = list(script), []
        how = {"session_id": uuid.uuid4().hex, "state_delta": self.given}
        async for _ in self.runner.run_async(**self.ids | how, new_message=said(text="Work.")):
            pass
        return self.model.shown

    @staticmethod
    def with_context(body):
        from google.adk.tools import ToolContext

        def credit(order: str, tool_context: ToolContext) -> str:
            """Credit the customer."""
            return body(tool_context.state, order)

        return credit

    @staticmethod
    def with_state(body):
        def credit(order: str, tool_context) -> str:
            """Credit the customer."""
            tool_context.state["credit"] = body(order)
            return "credited"

        return credit

    @staticmethod
    def with_hand_off(body):
        def credit(order: str, tool_context) -> str:
            """Credit the customer."""
            tool_context.actions.transfer_to_agent = "colleague"
            return body(order)

        return credit

    @staticmethod
    def with_question(body):
        def pay(invoice: str, tool_context) -> str:
            """Pay an invoice."""

            def ask():
                if tool_context.tool_confirmation is None:
                    tool_context.request_confirmation(hint=f"Pay {invoice}?")
                    tool_context.actions.skip_summarization = True
                    return False
                return tool_context.tool_confirmation.confirmed

            return body(invoice, ask)

        return pay

    @staticmethod
    def fallback(script):
        from tests.integrations.adk.scripted import Scripted

        return Scripted(model="spare", script=list(script))

    def _note(self, callback_context, llm_response):
        if not llm_response.partial:
            parts = (llm_response.content and llm_response.content.parts) or ()
            calls = [part.function_call for part in parts if part.function_call]
            calls = tuple(ToolCall(call.name, json.dumps(call.args)) for call in calls)
            self.replies.append(Reply(text_of(llm_response), calls))

    def schemas(self):
        self.ask("Hello.", ["Hello."])
        return self.model.declared

    def send(self, script, **arguments):
        from google.adk.agents.run_config import RunConfig, StreamingMode

        self.model.script, self.model.shown, self.events = list(script), [], []
        self.model.heard = self.heard = []
        self.replies = []
        is_streamed = self.mode == "async_stream"
        if is_streamed:
            arguments["run_config"] = RunConfig(streaming_mode=StreamingMode.SSE)

        async def collect():
            async with asyncio.timeout(100):
                async for event in self.runner.run_async(**self.ids, **arguments):
                    self.events.append(event)

        if self.mode == "sync":
            self.events += self.runner.run(**self.ids, **arguments)
        else:
            asyncio.run(collect())
        answers = [text_of(each) for each in self.events if each.is_final_response()]
        answer = next(filter(None, reversed(answers)), None)
        if is_streamed:
            assert "".join(text_of(each) for each in self.events if each.partial) == (answer or "")
        if self.output and answer:
            answer = self.output.model_validate_json(answer)
        return Transcript(answer, self.model.shown)


def said(**part):
    from google.genai.types import Content, Part

    return Content(role="user", parts=[Part(**part)])


def text_of(event):
    parts = (event.content and event.content.parts) or ()
    return "".join(part.text or "" for part in parts if not part.thought)


def _allow_whole_defaults():
    """ADK 1 refuses to declare the suite's `amount: float = 10`."""
    if IS_OLD:
        from google.adk.tools import _function_parameter_parse_util as parser

        parser._is_default_value_compatible = lambda default, annotation: True


@functools.lru_cache(maxsize=1)
def renew_tracer(provider):
    """ADK keeps the tracer that it got on import, and each test has a provider of its own."""
    from google.adk.telemetry import tracing

    old = tracing.tracer
    new = provider.get_tracer("gcp.vertex.agent")
    for name, module in list(sys.modules.items()):
        if name.startswith("google.adk.") and vars(module).get("tracer") is old:
            module.tracer = new
