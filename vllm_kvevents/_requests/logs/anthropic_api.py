"""A call to Anthropic's Messages API, as the chat that vLLM makes of it.

Gateways and spans log some parts of such a call in the chat's form already. Those parts are kept.
tests/server/test_logs.py compares the result with a real server's.
"""

import json
from functools import cached_property
from typing import Any

import msgspec

from ..traces.fields import Fields, Size
from .chat import BILLING_HEADER, Json, tool_call
from .tokenizers import NeedsTokenizer, Tokenizer

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_FINISH_REASONS = {"max_tokens": "length", "tool_use": "tool_calls"}
# These blocks add nothing to a prompt. Text and thinking are here for when they are empty.
_UNRENDERED_BLOCKS = ("redacted_thinking", "tool_reference", "text", "thinking")


class _AnthropicTool(msgspec.Struct):
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    function: Json | None = None  # in the chat's form


class _ToolChange(msgspec.Struct):
    name: str | None = None
    definition: _AnthropicTool | None = None


class _ContentBlock(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: Json | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[_ContentBlock] | None" = None
    tool: _ToolChange | None = None
    image_url: Json | None = None  # in the chat's form


class _AnthropicMessage(msgspec.Struct):
    role: str
    content: str | list[_ContentBlock] | None = None
    # In the chat's form.
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None


class _AnthropicCall(msgspec.Struct):
    messages: list[_AnthropicMessage]
    system: str | list[_ContentBlock] | None = None
    tools: list[_AnthropicTool] = []
    tool_choice: str | Json | None = None
    thinking: Json = {}
    output_config: Json = {}
    reasoning_effort: str | None = None
    input_length: Size | None = None
    cached_tokens: Size = 0
    cache_creation_tokens: Size = 0
    reply: list[_ContentBlock] | None = msgspec.field(name="response.content", default=None)
    stop_reason: str | None = msgspec.field(name="response.stop_reason", default=None)


class TemplateTraits:
    """What vLLM learns by trying the chat template, in order to convert Anthropic's calls."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._given_tokenizer = tokenizer

    @cached_property
    def keeps_late_system(self) -> bool:
        """False if later system messages are merged into the first, which breaks the prefix."""
        return self._tokenizer.keeps_late_system()

    @cached_property
    def effort_without_thinking(self) -> str:
        """The effort that stands for "disabled": "none", unless the template ignores "none"."""
        without = self._tokens_at("none")
        if without is None or without in map(self._tokens_at, _EFFORTS):
            return "low"
        return "none"

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is None:
            raise NeedsTokenizer
        return self._given_tokenizer

    def _tokens_at(self, effort: str) -> list[int] | None:
        probe = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}
        try:
            return self._tokenizer.tokenize(
                {**probe, "add_generation_prompt": True, "add_special_tokens": False}
            )
        except ValueError:
            return None


def as_chat(fields: Fields, template: TemplateTraits) -> Json:
    """The fields of the same call as a chat."""
    if isinstance(fields.values.get("content"), list):  # the reply's keys are beside the request's
        fields.values.setdefault("response.content", fields.values["content"])
    call = fields.as_struct(_AnthropicCall)
    chat: Json = {
        "messages": _messages(call, template),
        "tools": [_as_function(tool) for tool in _tools_in_effect(call)] or None,
        "reasoning_effort": call.output_config.get("effort") or call.reasoning_effort,
    }
    if call.thinking.get("type") in ("disabled", "between_tools"):
        chat["reasoning_effort"] = template.effort_without_thinking
    match call.output_config:
        case {"format": {"schema": dict(schema)}} if schema:
            described = {"name": "json_schema", "schema": schema}
            chat["response_format"] = {"type": "json_schema", "json_schema": described}
    if isinstance(choice := call.tool_choice, dict) and "function" not in choice:
        named = {"type": "function", "function": {"name": choice.get("name")}}
        chat["tool_choice"] = _TOOL_CHOICES.get(str(choice.get("type")), named)
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    is_anthropic_usage = fields.names.get("input_length", "").endswith("usage.input_tokens")
    if call.input_length is not None and is_anthropic_usage:
        # Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
        chat["input_length"] = call.input_length + call.cached_tokens + call.cache_creation_tokens
    if call.reply is not None:
        (reply,) = _converted(_AnthropicMessage("assistant", call.reply))
        if isinstance(reply.get("content"), list):
            reply["content"] = "".join(part.get("text", "") for part in reply["content"])
        finish_reason = call.stop_reason and _FINISH_REASONS.get(call.stop_reason, "stop")
        chat["choices"] = [{"message": reply, "finish_reason": finish_reason}]
    return chat


def _messages(call: _AnthropicCall, template: TemplateTraits) -> list[Json]:
    system = call.system if isinstance(call.system, str) else _system_text(call.system)
    messages = [{"role": "system", "content": system}] if system else []
    for message in call.messages:
        if message.role != "system":
            messages += _converted(message)
        elif text := _system_text(message.content):
            if not messages or template.keeps_late_system:
                messages.append({"role": "system", "content": text})
            elif messages[0]["role"] == "system":
                messages[0]["content"] += text
            else:
                messages.insert(0, {"role": "system", "content": text})
    return messages


def _system_text(content: str | list[_ContentBlock] | None) -> str:
    """The texts, joined with nothing between, and without Claude Code's billing header."""
    if isinstance(content, str):
        content = [_ContentBlock("text", content)]
    texts = [block.text for block in content or () if block.type == "text" and block.text]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _converted(message: _AnthropicMessage) -> list[Json]:
    """The chat messages for one message. Each tool result is a message, and comes first."""
    results: list[Json] = []
    parts: list[Json] = []
    thoughts = [] if message.reasoning is None else [message.reasoning]
    calls = list(message.tool_calls or ())
    for block in message.content if isinstance(message.content, list) else ():
        if block.type == "text" and block.text:
            parts.append({"type": "text", "text": block.text})
        elif block.type in ("image", "image_url"):
            parts.append(_image(block))
        elif block.type == "thinking" and block.thinking is not None:
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            calls.append(tool_call(block.id, block.name or "", block.input))
        elif block.type == "tool_result" and message.role == "user":
            results += _tool_result(block)
        elif block.type not in _UNRENDERED_BLOCKS:
            raise ValueError("a block of a message has a type that vLLM does not take there")
    converted: Json = {"role": message.role}
    if isinstance(message.content, str):
        converted["content"] = message.content
    elif parts:
        is_one_text = len(parts) == 1 and parts[0]["type"] == "text"
        converted["content"] = parts[0]["text"] if is_one_text else parts
    elif message.role == "user":
        return results
    if thoughts:
        converted["reasoning"] = "".join(thoughts)
    if calls:
        converted["tool_calls"] = calls
    if message.tool_call_id is not None:
        converted["tool_call_id"] = message.tool_call_id
    return [*results, converted]


def _tool_result(result: _ContentBlock) -> list[Json]:
    """The tool's message, and then a user's message with the result's images, if it has any."""
    blocks = result.content or []
    if isinstance(blocks, str):
        blocks = [_ContentBlock("text", blocks)]
    text = "\n".join(block.text or "" for block in blocks if block.type == "text")
    names = [block.tool_name or block.name for block in blocks if block.type == "tool_reference"]
    content: Any = text
    if names:
        content = [{"type": "tool_reference", "name": name} for name in names]
        if text:
            content.append({"type": "text", "text": text})
    messages = [{"role": "tool", "tool_call_id": result.tool_use_id or "", "content": content}]
    if images := [_image(block) for block in blocks if block.type == "image"]:
        messages.append({"role": "user", "content": images})
    return messages


def _image(block: _ContentBlock) -> Json:
    """An image is never loaded, so any URL will do that differs between images."""
    return {"type": "image_url", "image_url": block.image_url or {"url": json.dumps(block.source)}}


def _tools_in_effect(call: _AnthropicCall) -> list[_AnthropicTool]:
    """The tools after the additions and removals in the call's system messages."""
    changes = [
        (block.type, block.tool)
        for message in call.messages
        if isinstance(message.content, list)
        for block in message.content
        if block.tool is not None
    ]
    if not changes:
        return call.tools
    tools = {tool.name: tool for tool in call.tools}
    removed = set()
    for kind, change in changes:
        name = change.definition.name if change.definition else change.name
        if change.definition:
            tools[name] = change.definition
        elif name not in tools:
            raise ValueError("it adds or removes a tool that it does not define")
        elif kind == "tool_addition":
            tools[name].defer_loading = None
        if kind == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    return [tool for name, tool in tools.items() if name not in removed]


def _as_function(tool: _AnthropicTool) -> Json:
    if tool.function is not None:
        return {"type": "function", "function": tool.function}
    if tool.name is None or tool.input_schema is None:
        raise ValueError("one of its tools has no `name` or no `input_schema`")
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": {**tool.input_schema, "type": tool.input_schema.get("type", "object")},
        "strict": tool.strict,
        "defer_loading": tool.defer_loading,
    }
    return {"type": "function", "function": function}
