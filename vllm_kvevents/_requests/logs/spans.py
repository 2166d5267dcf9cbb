"""The calls in OpenTelemetry's GenAI spans.

A span is either one JSON object, as the SDK's console exporter prints, or is listed in OTLP's JSON.
The prompt is in `gen_ai.input.messages`, or in the `gen_ai.prompt.N.*` of older OpenLLMetry.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..traces.files import JsonRow
from ..traces.unreadable import Unreadable
from .apis import ANTHROPIC, CHAT, COMPLETIONS
from .chat import Json, tool_call

# The keys under which an export lists its spans, from the outermost.
_LIST_KEYS = ("resourceSpans", "resource_spans", "scopeSpans", "scope_spans", "spans")
_MODEL_OPERATIONS = ("chat", "completion", "text_completion", "generate_content")
_ERROR_STATUSES = (2, "ERROR", "STATUS_CODE_ERROR")
_MEDIA_PARTS = ("blob", "file", "uri")
# Each key of a plain row, with the attributes that may hold its value.
_ATTRIBUTES = {
    "model": ("gen_ai.request.model", "gen_ai.response.model"),
    "request_id": ("gen_ai.response.id",),
    "session_id": ("gen_ai.conversation.id", "session.id"),
    "n": ("gen_ai.request.choice.count",),
    "reasoning_effort": ("gen_ai.request.reasoning_effort",),
    "prompt_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "completion_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "cached_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
    ),
}
_NO_MESSAGES = (
    "its span has no messages. Have the instrumentation capture content in spans, as with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only"
)
_MALFORMED = "its span's messages are cut short, or are not as OpenTelemetry defines them"
_SHAPE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def has_spans(row: Json) -> bool:
    """Whether the row is a span, or an export that lists spans."""
    if "attributes" in row:
        return not row.keys().isdisjoint(("context", "span_id", "spanId"))
    return not row.keys().isdisjoint(_LIST_KEYS) and "messages" not in row


class _SpanNames(NamedTuple):
    """The ids of a span, of the span's parent and of the model's reply. "" stands for none."""

    own: str
    parent: str
    reply: str


class Spans:
    """Takes the spans of one file, and yields a row for each call to a model.

    Nested instrumentations make several spans of one call. So a span is skipped if its parent or
    its child was a call with as many messages.
    """

    def __init__(self) -> None:
        # The number of messages in each call, by the id of the call's span and of its parent.
        self._sizes_by_span: dict[str, int] = {}
        self._sizes_by_parent: dict[str, int] = {}
        self._reply_ids: set[str] = set()
        self._without_messages: list[tuple[str, _SpanNames]] = []  # each with its place

    def take(self, row: JsonRow) -> Iterator[JsonRow | Unreadable]:
        """Yield the calls in a row of which `has_spans` holds."""
        for number, span in enumerate(_spans_in(row.values), 1):
            place = row.place if span is row.values else f"{row.place}, span {number}"
            try:
                call = self._call_in(place, span)
            except _SHAPE_ERRORS:  # a span can hold any JSON
                yield Unreadable(place, _MALFORMED)
            else:
                if call is not None:
                    yield JsonRow(place, call)

    def finish(self) -> Iterator[Unreadable]:
        """Yield the calls of which no span had the messages."""
        for place, names in self._without_messages:
            if names.reply not in self._reply_ids and not self._sizes_of_nested_calls(names):
                yield Unreadable(place, _NO_MESSAGES)

    def _call_in(self, place: str, span: Json) -> Json | None:
        attributes = _attributes(span.get("attributes") or {})
        operation = _first(attributes, "gen_ai.operation.name", "llm.request.type")
        if operation is not None and operation not in _MODEL_OPERATIONS:
            return None  # such as a span of an agent or a tool
        names = _SpanNames(
            str(_first({**span, **span.get("context", {})}, "span_id", "spanId") or ""),
            str(_first(span, "parent_id", "parent_span_id", "parentSpanId") or ""),
            str(attributes.get("gen_ai.response.id") or ""),
        )
        messages = _prompt(attributes)
        if not messages:
            if operation is not None:
                self._without_messages.append((place, names))
            return None
        is_repeated = len(messages) in self._sizes_of_nested_calls(names)
        self._remember(names, len(messages))
        return None if is_repeated else _as_row(span, attributes, messages)

    def _remember(self, names: _SpanNames, size: int) -> None:
        if names.own:
            self._sizes_by_span[names.own] = size
        if names.parent:
            self._sizes_by_parent[names.parent] = size
        if names.reply:
            self._reply_ids.add(names.reply)

    def _sizes_of_nested_calls(self, names: _SpanNames) -> list[int]:
        sizes = (self._sizes_by_span.get(names.parent), self._sizes_by_parent.get(names.own))
        return [size for size in sizes if size is not None]


def _spans_in(export: Json) -> Iterator[Json]:
    pending = [export]
    while pending:
        item = pending.pop()
        listed = _first(item, *_LIST_KEYS)
        if isinstance(listed, list):
            pending += (inner for inner in reversed(listed) if isinstance(inner, dict))
        else:
            yield item


def _as_row(span: Json, attributes: Json, messages: list[Json]) -> Json:
    row = {key: _first(attributes, *names) for key, names in _ATTRIBUTES.items()}
    row["timestamp"] = _first(span, "start_time", "startTimeUnixNano", "start_time_unix_nano")
    row["error"] = _first(span.get("status") or {}, "status_code", "code") in _ERROR_STATUSES
    row["choices"] = _choices(attributes) or None
    is_completion = attributes.get("gen_ai.operation.name") == "text_completion"
    if is_completion or "gen_ai.prompt.0.user" in attributes:
        return {**row, "url": COMPLETIONS, "prompt": messages[0]["content"]}
    provider = str(_first(attributes, "gen_ai.provider.name", "gen_ai.system"))
    url = ANTHROPIC if provider.lower() == "anthropic" else CHAT
    return {**row, "url": url, "messages": messages, "tools": _tools(attributes) or None}


def _attributes(attributes: Json | list[Json]) -> Json:
    """OTLP lists attributes as pairs, and wraps each value in an object that names its type."""
    if isinstance(attributes, dict):
        return attributes
    return {pair["key"]: _otlp_value(pair.get("value") or {}) for pair in attributes}


def _otlp_value(wrapped: Json) -> Any:
    if not wrapped:
        return None
    ((kind, value),) = wrapped.items()
    if kind.startswith("array"):
        return [_otlp_value(item) for item in value.get("values", ())]
    if kind.startswith("kvlist"):
        return _attributes(value.get("values", []))
    return int(value) if kind.startswith("int") else value


def _prompt(attributes: Json) -> list[Json]:
    """The prompt as chat messages. Empty if the span did not capture the prompt."""
    messages = _parsed(attributes.get("gen_ai.input.messages"))
    if not messages:
        return [_from_numbered(message) for message in _numbered(attributes, "gen_ai.prompt")]
    if system := attributes.get("gen_ai.system_instructions"):
        parts = _listed_parts(system)
        key = "content" if isinstance(parts, str) else "parts"
        messages = [{"role": "system", key: parts}, *messages]
    return [converted for message in messages for converted in _from_parts(message)]


def _choices(attributes: Json) -> list[Json]:
    if replies := _parsed(attributes.get("gen_ai.output.messages")):
        messages = [_from_parts(reply)[-1] for reply in replies]
    else:
        replies = _numbered(attributes, "gen_ai.completion")
        messages = [{**_from_numbered(reply), "content": reply.get("content")} for reply in replies]
    choices = []
    for reply, message in zip(replies, messages, strict=True):
        if isinstance(message.get("content"), list):
            message["content"] = "".join(part.get("text", "") for part in message["content"])
        choices.append({"message": message, "finish_reason": reply.get("finish_reason") or None})
    return choices


def _tools(attributes: Json) -> list[Json]:
    definitions = _parsed(attributes.get("gen_ai.tool.definitions"))
    tools = []
    for tool in definitions or _numbered(attributes, "llm.request.functions"):
        function = dict(tool.get("function") or tool)
        function["parameters"] = _parsed(_first(function, "parameters", "input_schema"))
        tools.append({"type": "function", "function": function})
    return tools


def _from_parts(message: Json) -> list[Json]:
    """The chat messages for one of the convention's messages. Each tool result is a message."""
    if "parts" not in message:
        return [message]
    results, content, calls, thoughts = [], [], [], []
    for part in message["parts"]:
        kind = part["type"]
        if kind == "tool_call_response":
            result = _first(part, "response", "result") or ""
            if not isinstance(result, str) and not _are_parts(result):
                result = json.dumps(result)
            results.append({"role": "tool", "tool_call_id": part.get("id"), "content": result})
        elif kind == "tool_call":
            calls.append(tool_call(part.get("id"), part["name"], part.get("arguments")))
        elif kind == "reasoning":
            thoughts.append(part["content"])
        elif kind in _MEDIA_PARTS:
            content.append({"type": "image_url", "image_url": {"url": json.dumps(part)}})
        else:
            content.append({"type": kind, "text": part.get("content")})
    if results and not (content or calls or thoughts):
        return results
    is_one_text = len(content) == 1 and content[0]["type"] == "text"
    converted = {"role": message["role"], "content": content[0]["text"] if is_one_text else content}
    if calls:
        converted["tool_calls"] = calls
    if thoughts:
        converted["reasoning"] = "".join(thoughts)
    return [*results, converted]


def _from_numbered(flat: Json) -> Json:
    """The chat message for the attributes under `gen_ai.prompt.N` or `gen_ai.completion.N`."""
    content = _listed_parts(_first(flat, "content", "user") or "")
    message = {"role": flat.get("role", "user"), "content": content}
    if calls := _numbered(flat, "tool_calls"):
        message["tool_calls"] = [
            tool_call(call.get("id"), call["name"], call.get("arguments")) for call in calls
        ]
    if "tool_call_id" in flat:
        message["tool_call_id"] = flat["tool_call_id"]
    return message


def _numbered(attributes: Json, prefix: str) -> list[Json]:
    """For each N in order, the attributes `prefix.N.key` by their keys."""
    items: defaultdict[int, Json] = defaultdict(dict)
    for name, value in attributes.items():
        if name.startswith(f"{prefix}."):
            number, _, key = name.removeprefix(f"{prefix}.").partition(".")
            if number.isdigit():
                items[int(number)][key] = value
    return [items[number] for number in sorted(items)]


def _listed_parts(content: Any) -> Any:
    """The parts that `content` lists as JSON, or else `content` itself."""
    with contextlib.suppress(ValueError):
        if _are_parts(parts := _parsed(content)):
            return parts
    return content


def _are_parts(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(part, dict) and "type" in part for part in value)


def _parsed(value: Any) -> Any:
    """A structured attribute. Most exporters write such a value as JSON text."""
    return json.loads(value) if isinstance(value, str) and value else value


def _first(values: Json, *keys: str) -> Any:
    """The value of the first of the keys that has a value."""
    return next((values[key] for key in keys if values.get(key) not in (None, "", [])), None)
