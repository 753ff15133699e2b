"""Pydantic AI on a scripted `FunctionModel`."""

import asyncio
import json
import uuid

from tests.frameworks.contract import Agent, ToolResult, Transcript, Use


def sdk():
    """Imported late, since that takes seconds."""
    import pydantic_ai.models.function

    return pydantic_ai


class Script:
    def __init__(self, *steps):
        self.steps, self.results = list(steps), []
        self.model = sdk().models.function.FunctionModel(self._reply, stream_function=self._stream)

    def _next(self, messages):
        self.results += [
            ToolResult(part.tool_name, part.model_response_str(), part.outcome != "success")
            for part in messages[-1].parts
            if isinstance(part, sdk().ToolReturnPart)
        ]
        step = self.steps.pop(0)
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, str):
            return step
        return [(use.tool, json.dumps(use.arguments), use.id or uuid.uuid4().hex) for use in step]

    async def _reply(self, messages, info):
        step = self._next(messages)
        parts = (
            [sdk().TextPart(step)]
            if isinstance(step, str)
            else [sdk().ToolCallPart(*c) for c in step]
        )
        return sdk().ModelResponse(parts)

    async def _stream(self, messages, info):
        step = self._next(messages)
        if isinstance(step, str):
            yield step[:2]
            yield step[2:]
            return
        for index, (name, arguments, id) in enumerate(step):
            yield {index: sdk().models.function.DeltaToolCall(name, arguments, tool_call_id=id)}


class RealAgent(Agent):
    modes = ("sync", "async", "stream", "async_stream")
    abilities = frozenset({"approval", "conversation", "sub_agent"})

    def __init__(self, tools, *, mode, conversation="chat", native=None, gated=(), delegate=False):
        from trueact_pydantic_ai import TrueactCapability

        self.mode, self.conversation, self.delegate = mode, conversation, delegate
        self.script, self.lead_script = Script(), Script()
        self.tools = [
            tool
            if isinstance(tool, sdk().Tool)
            else sdk().Tool(tool, requires_approval=tool.__name__ in gated)
            for tool in tools
        ]
        self.history, self.output = b"[]", None

        def build(name, script, tools):
            return sdk().Agent(
                script.model,
                name=name,
                tools=tools,
                output_type=[str, sdk().DeferredToolRequests],
                capabilities=[] if native is None else [TrueactCapability(**native)],
            )

        self.agent = sub_agent = build("worker", self.script, self.tools)

        async def worker(task: str) -> str:
            return (await sub_agent.run(task)).output

        if delegate:
            self.agent = build("lead", self.lead_script, [worker])

    def ask(self, message, script):
        self.lead_script.steps = [[Use("worker", {"task": message})], *script[-1:]]
        return self._run(script, user_prompt=message)

    def approve(self, script):
        approvals = {call.tool_call_id: True for call in self.output.approvals}
        return self._run(
            script, deferred_tool_results=sdk().DeferredToolResults(approvals=approvals)
        )

    def schemas(self):
        return {tool.name: tool.tool_def for tool in self.tools}

    def _run(self, script, **options):
        self.script.steps, self.script.results = list(script), []
        # Through JSON, as an application that waits for a person keeps it.
        history = sdk().ModelMessagesTypeAdapter.validate_json(self.history)
        options |= {"message_history": history, "conversation_id": self.conversation}
        getattr(self, f"_{self.mode}")(options)
        is_paused = isinstance(self.output, sdk().DeferredToolRequests)
        return Transcript(None if is_paused else self.output, self.script.results)

    def _sync(self, options):
        self._keep(self.agent.run_sync(**options))

    def _async(self, options):
        self._keep(asyncio.run(self.agent.run(**options)))

    def _stream(self, options):
        with self.agent.run_stream_sync(**options) as result:
            *_, self.output = result.stream_output()
            self.history = result.all_messages_json()

    def _async_stream(self, options):
        async def read():
            async with self.agent.run_stream(**options) as result:
                is_text = not result.response.tool_calls
                deltas = [each async for each in result.stream_text(delta=True)] if is_text else []
                self.output, self.history = await result.get_output(), result.all_messages_json()
                assert not is_text or "".join(deltas) == self.output

        asyncio.run(read())

    def _keep(self, result):
        self.output, self.history = result.output, result.all_messages_json()
