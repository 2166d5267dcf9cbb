"""A call to the Responses API, as the chat that vLLM makes of it.

tests/server/test_logs.py compares the result with a real server's.
"""

import json
from typing import Any

import msgspec

from ..traces.fields import Fields
from .chat import Json, tool_call

# vLLM shows a custom tool and a client's tool search to the model as functions with these schemas.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "What to search the available tools for."}
    },
    "required": ["query"],
}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class _ResponsesTool(msgspec.Struct):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: Json | None = None  # of a custom tool
    execution: str | None = None  # of a tool search
    tools: "list[_ResponsesTool]" = []  # of a namespace
    function: Json | None = None  # a gateway may have converted the tool already


class _InputItem(msgspec.Struct):
    """An item of a call's input, or of a reply's output."""

    type: str | None = None
    role: str | None = None
    status: str | None = None
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[Json] | None = None
    tools: list[_ResponsesTool] | None = None


class _ResponsesCall(msgspec.Struct):
    input: str | list[_InputItem]
    instructions: str | None = None
    tools: list[_ResponsesTool] = []
    tool_choice: str | Json = "auto"
    reasoning: Json = {}
    output: list[_InputItem] | None = msgspec.field(name="response.output", default=None)
    status: str | None = msgspec.field(name="response.status", default=None)


def as_chat(fields: Fields) -> Json:
    """The fields of the same call as a chat, without the turns of a `previous_response_id`."""
    values = fields.values
    if isinstance(values.get("output"), list):  # the reply's keys are beside the request's
        values.setdefault("response.output", values["output"])
    call = fields.as_struct(_ResponsesCall)
    items = call.input
    if isinstance(items, str):
        items = [_InputItem(role="user", content=items)]
    system = [{"role": "system", "content": call.instructions}] if call.instructions else []
    is_prefill = bool(items) and _is_unfinished(items[-1])
    functions = _functions(call.tools)
    chat = {
        "messages": system + _messages(items),
        "tools": [{"type": "function", "function": function} for function in functions] or None,
        "tool_choice": _tool_choice(call.tool_choice) if functions else None,
        "reasoning_effort": call.reasoning.get("effort"),
        "add_generation_prompt": not is_prefill,
        "continue_final_message": is_prefill,
    }
    if call.output and call.status not in ("queued", "in_progress"):
        finish_reason = "length" if call.status == "incomplete" else "stop"
        chat["choices"] = [{"message": _reply(call.output), "finish_reason": finish_reason}]
    return chat


def with_reply(chat: Json) -> list[Json] | None:
    """The turns that vLLM stores for a later call. None if the log lacks the chat's reply.

    vLLM stores neither system messages, nor the reply's thinking and tool calls.
    """
    match chat:
        case {"messages": list(messages), "choices": [{"message": dict(reply)}, *_]}:
            text = reply.get("content")
        case {"messages": list(messages), "choices": [{"text": str(text)}, *_]}:
            pass
        case {"messages": list(messages), "response": str(text)}:
            pass
        case _:
            return None
    turns = [message for message in messages if not _is_system(message)]
    return [*turns, {"role": "assistant", "content": text}] if text else turns


def continued(earlier_turns: list[Json], chat: Json) -> list[Json]:
    """The chat's messages, with the earlier turns after the instructions."""
    messages = chat.get("messages")
    if not isinstance(messages, list):
        raise ValueError("it has a `previous_response_id` and no `input`")
    start = 1 if chat.get("instructions") else 0
    return [*messages[:start], *earlier_turns, *messages[start:]]


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "system"


def _is_unfinished(item: _InputItem) -> bool:
    is_text = item.type in (None, "message", "reasoning")
    return is_text and item.status in ("in_progress", "incomplete")


def _messages(items: list[_InputItem]) -> list[Json]:
    """The chat's messages. An assistant's thinking, text and calls in a row are one message."""
    messages: list[Json] = []

    def assistant_lacking(key: str | None) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or key in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.type in _CALLS:
            assistant_lacking(None).setdefault("tool_calls", []).append(_call(item))
        elif item.type == "reasoning":
            assistant_lacking("reasoning")["reasoning"] = _first_text(item.content or item.summary)
        elif item.role == "assistant":
            assistant_lacking("content")["content"] = _first_text(item.content)
        elif item.type in _RESULTS:
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type == "tool_search_output":
            found = "\n".join(map(_found_tool, _functions(item.tools or [])))
            messages.append({"role": "tool", "content": found, "tool_call_id": item.call_id})
        elif item.role is not None and item.type in (None, "message"):
            messages.append({"role": item.role, "content": item.content})
        else:
            raise ValueError("an input item is no message, thinking, tool call or tool result")
    return messages


def _reply(output: list[_InputItem]) -> Json:
    """The first generation in a reply. The server's own tools may have led to more."""
    generated = [item for item in output if item.type in ("message", "reasoning", *_CALLS)]
    return next(iter(_messages(generated)), {"role": "assistant"})


def _first_text(content: str | list[Json] | None) -> Any:
    """vLLM reads only the first part of an assistant's item."""
    if isinstance(content, str):
        return content
    return content[0].get("text", "") if content else ""


def _call(item: _InputItem) -> Json:
    if item.type == "tool_search_call":
        return tool_call(item.call_id or item.id, "tool_search", item.arguments)
    name = f"{item.namespace}__{item.name}" if item.namespace else item.name
    is_custom = item.type == "custom_tool_call"
    return tool_call(
        item.call_id, name, {"input": item.input or ""} if is_custom else item.arguments
    )


def _functions(tools: list[_ResponsesTool], prefix: str = "") -> list[Json]:
    """The functions that the model is shown. vLLM drops hosted tools, such as web search."""
    functions = []
    for tool in tools:
        function = {
            "name": f"{prefix}{tool.name}",
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
            "defer_loading": tool.defer_loading,
        }
        if tool.type == "namespace":
            functions += _functions(tool.tools, f"{tool.name}__")
        elif tool.type == "function":
            functions.append(tool.function or function)
        elif tool.type == "custom":
            function["description"] = _custom_description(tool)
            function["parameters"] = _CUSTOM_PARAMETERS
            functions.append(function)
        elif tool.type == "tool_search" and tool.execution == "client":
            function["name"] = "tool_search"
            function["description"] = tool.description or _SEARCH_DESCRIPTION
            function["parameters"] = tool.parameters or _SEARCH_PARAMETERS
            functions.append(function)
    return functions


def _custom_description(tool: _ResponsesTool) -> str | None:
    if not tool.format or tool.format.get("type") != "grammar":
        return tool.description
    syntax, grammar = tool.format.get("syntax"), tool.format.get("definition")
    rule = f"The `input` argument must match this {syntax} grammar:\n{grammar}"
    return f"{tool.description}\n\n{rule}" if tool.description else rule


def _found_tool(function: Json) -> str:
    """The line that tells the model of a function that a tool search found."""
    typed = {**function, "type": "function"}
    keys = ("name", "parameters", "type", "description")
    shown = {key: typed[key] for key in keys if typed.get(key) is not None}
    return json.dumps(shown, ensure_ascii=False)


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if "name" in choice:
        return {"type": "function", "function": {"name": choice["name"]}}
    return "auto"
