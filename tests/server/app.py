"""An app that talks to a server through each API, with the real clients.

As a program, it writes its calls to a file through LiteLLM's logging or through OpenLLMetry:

    python -m tests.server.app litellm|spans URL FOLDER
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import anthropic
import openai

from tests.plain.chats import RULES, parts, say

SCHEMA = {"type": "object", "properties": {"query": {"type": "string", "description": "Süß"}}}
SEARCH = {"name": "search", "description": "Find"}
ARGUMENTS = {"query": "Sicherung ü"}
REPLY_TOKENS = 70
REPLY = ("no model here. " * 5)[:REPLY_TOKENS]  # what a sandbox says


def chat_calls():
    """Two turns of an agent, for the Chat Completions API."""
    call = {"name": "search", "arguments": json.dumps(ARGUMENTS)}
    history = [
        say("system", f"Chat. {RULES}"),
        say("user", parts("Where is", "the fuse?")),
        say("assistant", "Look", tool_calls=[{"id": "c1", "type": "function", "function": call}]),
        say("tool", "Page 7", tool_call_id="c1"),
    ]
    tools = [{"type": "function", "function": {**SEARCH, "parameters": SCHEMA}}]
    for messages in (history, [*history, say("assistant", REPLY), say("user", "And?")]):
        yield dict(messages=messages, tools=tools, max_tokens=REPLY_TOKENS)


def responses_calls():
    """Two turns for the Responses API, as the Agents SDK sends them."""
    history = [
        say("user", "Where is the fuse?"),
        dict(type="function_call", call_id="c1", name="search", arguments=json.dumps(ARGUMENTS)),
        dict(type="function_call_output", call_id="c1", output="Page 7"),
    ]
    text = {"type": "output_text", "text": REPLY, "annotations": []}
    reply = say("assistant", [text], type="message", id="m1", status="completed")
    tools = [{"type": "function", **SEARCH, "parameters": SCHEMA}]
    for items in (history, [*history, reply, say("user", "And?")]):
        instructions = f"Responses. {RULES}"
        yield dict(
            input=items, instructions=instructions, tools=tools, max_output_tokens=REPLY_TOKENS
        )


def anthropic_calls():
    """Two turns as Claude Code sends them, with a billing header that changes."""
    result = {"type": "tool_result", "tool_use_id": "c1", "content": parts("Page 7", "Page 9")}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    call = {"type": "tool_use", "id": "c1", "name": "search", "input": ARGUMENTS}
    history = [
        say("user", parts("<system-reminder>Be brief.</system-reminder>", "Where is the fuse?")),
        say("assistant", [thought, *parts("Look"), call]),
        say("user", [result, *parts("Go on")]),
    ]
    later = [say("assistant", parts(REPLY)), say("user", "And?"), say("system", "Be briefer.")]
    tools = [{**SEARCH, "input_schema": SCHEMA}]
    for turn, messages in enumerate((history, history + later)):
        system = parts(f"x-anthropic-billing-header: cch={turn}", "You are Claude Code.", RULES)
        system[-1]["cache_control"] = {"type": "ephemeral"}
        yield dict(system=system, messages=messages, tools=tools, max_tokens=REPLY_TOKENS)


def chat_usage(usage):
    """The prompt's length and its hit."""
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def responses_usage(usage):
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def anthropic_usage(usage):
    hit = usage.cache_read_input_tokens
    return usage.input_tokens + usage.cache_creation_input_tokens + hit, hit


def talk(openai_client, anthropic_client, *, stores=True):
    """Makes every kind of call, some streamed, and yields the usage of each."""
    model = {"model": "sandbox"}
    first, second = chat_calls()
    yield chat_usage(openai_client.chat.completions.create(**model, **first).usage)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = openai_client.chat.completions.create(**model, **second, **streamed)
    yield chat_usage(last.usage)
    for prompt in (RULES, RULES + REPLY):
        reply = openai_client.completions.create(**model, prompt=prompt, max_tokens=REPLY_TOKENS)
        yield chat_usage(reply.usage)
    first, second = anthropic_calls()
    with anthropic_client.messages.stream(**model, **first) as stream:
        yield anthropic_usage(stream.get_final_message().usage)
    yield anthropic_usage(anthropic_client.messages.create(**model, **second).usage)
    # OpenLLMetry writes a response's span only if the response is complete, so a string ends it.
    ending = {"extra_body": {"stop": [REPLY], "include_stop_str_in_output": True}}
    first, second = ({**model, **call, **ending} for call in responses_calls())
    yield responses_usage(openai_client.responses.create(**first).usage)
    *_, last = openai_client.responses.create(**second, stream=True)
    reply = last.response
    yield responses_usage(reply.usage)
    for question in ("Why?", "Really?") if stores else ():
        more = {"input": question, "previous_response_id": reply.id}
        reply = openai_client.responses.create(**second | more)
        yield responses_usage(reply.usage)


def clients(url):
    return (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none"),
        anthropic.Anthropic(base_url=url, api_key="none"),
    )


def write_spans(url, folder):
    """Writes the console exporter's output to `console`, and the same spans as OTLP to `otlp`."""
    from google.protobuf.json_format import MessageToDict
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.instrumentation.anthropic import AnthropicInstrumentor
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    with open(folder / "console", "w") as console:
        provider = TracerProvider(shutdown_on_exit=False)
        memory = InMemorySpanExporter()
        for exporter in (memory, ConsoleSpanExporter(out=console)):
            provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        OpenAIInstrumentor().instrument()
        AnthropicInstrumentor().instrument()
        with trace.get_tracer("app").start_as_current_span("session"):
            for usage in talk(*clients(url), stores=False):  # no span has `previous_response_id`
                print("the app says", usage, file=console)
    (folder / "otlp").write_text(
        json.dumps(MessageToDict(encode_spans(memory.get_finished_spans())))
    )


async def write_litellm(url, folder):
    """Writes the standard logging payloads to `litellm`."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or the import fetches these two
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    import litellm
    from litellm.integrations.custom_logger import CustomLogger

    payloads = asyncio.Queue()

    class Logger(CustomLogger):
        async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
            payloads.put_nowait(kwargs["standard_logging_object"])

    async def send(function, **call):
        reply = await function(**{"model": "hosted_vllm/sandbox", "api_base": f"{url}/v1"} | call)
        with open(folder / "litellm", "a") as file:
            print(json.dumps(await payloads.get(), default=str), file=file)
        return reply

    litellm.callbacks = [Logger()]
    for call in chat_calls():
        await send(litellm.acompletion, **call)
    for prompt in (RULES, RULES + REPLY):
        await send(litellm.atext_completion, prompt=prompt, api_key="none")
    for call in anthropic_calls():
        direct = {"model": "anthropic/sandbox", "api_base": url, "api_key": "none"}
        await send(litellm.anthropic.messages.acreate, **call, **direct)
    for call in responses_calls():
        reply = await send(litellm.aresponses, **call)
    await send(litellm.aresponses, **call | {"input": "Why?", "previous_response_id": reply.id})


if __name__ == "__main__":
    kind, url, folder = sys.argv[1:]
    if kind == "spans":
        write_spans(url, Path(folder))
    else:
        asyncio.run(write_litellm(url, Path(folder)))
