"""Every real SDK on every HTTP library that it takes, behind one way of asking."""

import asyncio
import contextlib
import inspect
import json

import aiohttp
import anthropic
import httpx
import httpx2
import openai
from google import genai

from tests.support.agentchaos import TOOL, Seen

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "units": {"type": "string"}}}
KEY = "first-secret-key"
NAMES = [
    *(
        f"{format}-{library}-{mode}"
        for format in ("chat", "responses", "messages", "gemini")
        for library in ("httpx", "httpx2")
        for mode in ("sync", "async")
        if (format, library) != ("messages", "httpx")  # Anthropic's SDK refuses it.
    ),
    "gemini-aiohttp-async",
]
STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError, genai.errors.APIError)
_FINISHES = {
    **dict.fromkeys(("stop", "tool_calls", "completed", "end_turn", "tool_use", "STOP"), "stop"),
    **dict.fromkeys(("length", "max_output_tokens", "max_tokens", "MAX_TOKENS"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "SAFETY"), "filtered"),
    None: "broken",
}


class Client:
    """`options` go to the HTTP library's own client."""

    def __init__(self, name, url, retries=0, timeout=30, **options):
        self.format, self.library, mode = name.split("-")
        self.is_async = mode == "async"
        self.runner = asyncio.Runner()
        self.runner.run(self._connect(url, retries, timeout, options))

    async def _connect(self, url, retries, timeout, options):
        if self.library == "aiohttp":
            self.http = aiohttp.ClientSession(**options) if options else None
            where = {"aiohttp_client": self.http}
        else:
            library = {"httpx": httpx, "httpx2": httpx2}[self.library]
            # No TLS here, and loading the system's certificates is slow.
            kind = library.AsyncClient if self.is_async else library.Client
            self.http = kind(verify=False, **options)
            where = {"httpx_async_client" if self.is_async else "httpx_client": self.http}
        common = {"api_key": KEY, "max_retries": retries, "timeout": timeout}
        if self.format == "gemini":
            if retries:
                where["retry_options"] = {"attempts": retries + 1, "max_delay": 0.01}
            where |= {"base_url": url, "timeout": int(timeout * 1000)}
            self._owner = genai.Client(api_key=KEY, http_options=where)
            self.sdk = self._owner.aio if self.is_async else self._owner
        elif self.format == "messages":
            kind = anthropic.AsyncAnthropic if self.is_async else anthropic.Anthropic
            self.sdk = kind(base_url=url, http_client=self.http, **common)
        else:
            kind = openai.AsyncOpenAI if self.is_async else openai.OpenAI
            self.sdk = kind(base_url=f"{url}/v1", http_client=self.http, **common)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def close():
            for each in filter(None, (self.sdk, self.http)):
                await done((getattr(each, "aclose", None) or each.close)())

        with contextlib.closing(self.runner):
            self.runner.run(close())

    def run(self, coroutine):
        """In a copy of the caller's context, where its chaos and its run are."""
        return self.runner.get_loop().run_until_complete(coroutine)

    def ask(self, streamed, question="What is the weather?", on_item=lambda _: None):
        async def asking():
            answer = await self.start(streamed, question)
            items = [] if streamed else [answer]
            async for item in each_of(answer if streamed else []):
                items.append(item)
                on_item(item)
            return _READERS[self.format](items, streamed)

        text, calls, finish = self.run(asking())
        return Seen(text, calls, _FINISHES[finish])

    async def start(self, streamed, question="What is the weather?"):
        messages = [{"role": "user", "content": question}]
        common = {"model": "first", "stream": streamed}
        function = {"name": TOOL, "parameters": SCHEMA}
        if self.format == "chat":
            tools = [{"type": "function", "function": function}]
            answer = self.sdk.chat.completions.create(messages=messages, tools=tools, **common)
        elif self.format == "responses":
            tools = [{"type": "function", **function}]
            answer = self.sdk.responses.create(input=question, tools=tools, **common)
        elif self.format == "messages":
            tools = [{"name": TOOL, "input_schema": SCHEMA}]
            answer = self.sdk.messages.create(
                messages=messages, tools=tools, max_tokens=99, **common
            )
        else:
            models = self.sdk.models
            generate = models.generate_content_stream if streamed else models.generate_content
            tools = [{"function_declarations": [{"name": TOOL, "parameters_json_schema": SCHEMA}]}]
            answer = generate(model="first", contents=question, config={"tools": tools})
        return await done(answer)


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def each_of(items):
    if hasattr(items, "__aiter__"):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def status_of(error):
    return getattr(error, "status_code", None) or error.code


def _parsed(name, arguments):
    with contextlib.suppress(ValueError):
        arguments = json.loads(arguments or "{}")
    return name, arguments


def _chat(items, streamed):
    choices = [choice for item in items for choice in item.choices]
    messages = [choice.delta if streamed else choice.message for choice in choices]
    parts = [call.function for message in messages for call in message.tool_calls or ()]
    calls = parts and [_parsed(parts[0].name, "".join(part.arguments for part in parts))]
    return "".join(m.content or "" for m in messages), calls, choices[-1].finish_reason


def _responses(items, streamed):
    whole = getattr(items[-1], "response", None) if streamed else items[0]
    finish = whole and (
        whole.incomplete_details.reason if whole.incomplete_details else whole.status
    )
    if not streamed:
        calls = [_parsed(o.name, o.arguments) for o in whole.output if o.type == "function_call"]
        return whole.output_text, calls, finish

    def joined(kind):
        return "".join(item.delta for item in items if item.type == f"response.{kind}.delta")

    added = [item.item for item in items if item.type == "response.output_item.added"]
    arguments = joined("function_call_arguments")
    calls = [_parsed(each.name, arguments) for each in added if each.type == "function_call"]
    return joined("output_text"), calls, finish


def _messages(items, streamed):
    if not streamed:
        blocks = items[0].content
        calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
        return "".join(getattr(block, "text", "") for block in blocks), calls, items[0].stop_reason

    def joined(field):
        return "".join(getattr(getattr(item, "delta", None), field, "") for item in items)

    blocks = [item.content_block for item in items if item.type == "content_block_start"]
    calls = [_parsed(b.name, joined("partial_json")) for b in blocks if b.type == "tool_use"]
    return joined("text"), calls, joined("stop_reason") or None


def _gemini(items, _):
    candidates = [item.candidates[0] for item in items]
    parts = [part for candidate in candidates for part in candidate.content.parts or ()]
    calls = [(p.function_call.name, p.function_call.args) for p in parts if p.function_call]
    finish = candidates[-1].finish_reason
    return "".join(part.text or "" for part in parts), calls, finish and finish.value


_READERS = {"chat": _chat, "responses": _responses, "messages": _messages, "gemini": _gemini}
