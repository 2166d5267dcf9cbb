"""What vLLM's OpenAI server makes of a chat request, before the chat template is applied.

tests/server/test_logs.py compares the result with a real server's.
"""

import hashlib
import json
from typing import Any

Json = dict[str, Any]

# The key under which each type of part has its text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "thinking": "thinking",
    "refusal": "refusal",
    "tool_reference": "name",
}
_MEDIA_KEYS = {
    *("image_url", "input_image", "image_embeds"),
    *("audio_url", "input_audio", "audio_embeds"),
    *("video_url", "video_embeds", "prompt_embeds"),
}
BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code changes it in every request
# A chat with a system message after the first turn, which some templates refuse.
LATE_SYSTEM_PROBE = [{"role": role, "content": "t"} for role in ("system", "user") * 2]


def tool_call(call_id: str | None, name: str | None, arguments: Any) -> Json:
    """A tool call as an assistant's message lists it. `arguments` is JSON text or an object."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": text}}


def without_media(messages: list[Json], stand_in: str) -> tuple[list[Json], list[str]]:
    """The messages with `stand_in` for each image, sound or video, and the media's digests."""
    digests = []

    def as_text(part: Any) -> Any:
        if not isinstance(part, dict) or _MEDIA_KEYS.isdisjoint([str(part.get("type")), *part]):
            return part
        content = json.dumps(part.get("uuid") or part, sort_keys=True)
        digests.append(hashlib.sha256(content.encode()).hexdigest())
        return {"type": "text", "text": stand_in}

    replaced = [
        {**message, "content": list(map(as_text, message["content"]))}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
    return replaced, digests


def with_reasoning(message: Json) -> Json:
    """The message with its thinking as `reasoning`. /tokenize ignores `reasoning_content`."""
    if message.get("reasoning") is None and message.get("reasoning_content") is not None:
        return {**message, "reasoning": message["reasoning_content"]}
    return message


def template_keywords(request: Json) -> Json:
    """The request's `chat_template_kwargs`, with the fields that vLLM merges into them."""
    arguments = dict(request.get("chat_template_kwargs") or {})
    for key in ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"):
        if key in request:
            arguments[key] = request[key]
    if "reasoning_effort" in request:
        arguments.setdefault("enable_thinking", request["reasoning_effort"] != "none")
    return arguments


def template_arguments(request: Json) -> Json:
    """The keywords for `apply_chat_template`."""
    arguments = template_keywords(request)
    if "chat_template" in request or arguments.keys() & {"chat_template", "tokenize"}:
        raise ValueError("it brings its own chat template, which only a server may apply")
    arguments = {key: value for key, value in arguments.items() if value not in (None, "auto")}
    return {"tools": list(map(_tool, request.get("tools", ()))) or None, **arguments}


def conversation(messages: list[Json], *, takes_parts: bool, knows_developer: bool) -> list[Json]:
    """The messages as the template gets them.

    Args:
        messages: the request's messages, with no media.
        takes_parts: the template goes through a content's parts. Otherwise the parts are joined.
        knows_developer: the template has that role. Otherwise such messages join the system prompt.

    Raises:
        ValueError: vLLM would refuse the messages.
    """
    parsed = [_message(message, takes_parts) for message in messages]
    if knows_developer or all(message["role"] != "developer" for message in parsed):
        return parsed
    systems = [message for message in parsed if message["role"] in ("system", "developer")]
    others = [message for message in parsed if message["role"] not in ("system", "developer")]
    if systems == parsed[:1]:
        return [{**systems[0], "role": "system"}, *others]
    texts = filter(None, (_joined(message["content"]) for message in systems))
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _tool(tool: Json) -> Json:
    """The tool with exactly vLLM's keys, in vLLM's order."""
    function = tool.get("function")
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("one of its tools has no `function` with a `name`")
    definition = {key: function.get(key) for key in ("name", "description", "parameters")}
    shaped = {"type": "function", "function": definition}
    if tool.get("defer_loading") is not None:
        shaped["defer_loading"] = tool["defer_loading"]
    for key in ("strict", "defer_loading"):
        value = shaped.get(key) if function.get(key) is None else function[key]
        if value is not None:
            definition[key] = value
    return shaped


def _message(message: Json, takes_parts: bool) -> Json:
    role = message.get("role")
    if not isinstance(role, str):
        raise ValueError("one of its messages has no `role`")
    content = message.get("content")
    if role == "assistant" and message.get("refusal"):
        content = content or message["refusal"]
    parts = _parts(content, is_system=role == "system")
    if not takes_parts:
        parts = [part for part in parts if part.get("text") != ""]
    is_plain_result = role == "tool" and all(part["type"] == "text" for part in parts)
    parsed = {
        "role": role,
        "content": parts if takes_parts and not is_plain_result else _joined(parts),
    }
    if role == "assistant":
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list):
            raise ValueError("its `tool_calls` are no list")
        if calls:
            parsed["tool_calls"] = list(map(_parsed_call, calls))
        if message.get("reasoning") is not None:
            parsed["reasoning"] = parsed["reasoning_content"] = message["reasoning"]
    elif role == "tool" and "tool_call_id" in message:
        parsed["tool_call_id"] = message["tool_call_id"]
    parsed |= {key: message[key] for key in ("name", "task") if isinstance(message.get(key), str)}
    return parsed


def _parts(content: Any, *, is_system: bool) -> list[Json]:
    parts = []
    if not isinstance(content, list):
        content = [] if content is None else [content]
    for part in content:
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        text = part.get(_TEXT_KEYS[kind]) if kind in _TEXT_KEYS else None
        if not isinstance(text, str):
            raise ValueError("a part of a message is neither text nor media of OpenAI's chat API")
        if is_system and text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2]
            if not text:
                continue
        is_reference = kind == "tool_reference"
        parts.append(
            {"type": kind, "name": text} if is_reference else {"type": "text", "text": text}
        )
    return parts


def _joined(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part[_TEXT_KEYS[part["type"]]] for part in content)


def _parsed_call(call: Any) -> Json:
    """The call with its keys in vLLM's order, and its arguments parsed for the template."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise ValueError("one of its tool calls has no `function`")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    arguments = arguments if isinstance(arguments, dict) else {}
    first_keys = dict.fromkeys(key for key in ("id", "function", "type") if key in call)
    function = {"arguments": None, **function} | {"arguments": arguments}
    return {**first_keys, **call, "function": function}
