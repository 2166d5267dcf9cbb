"""The first step in reading a log: takes each call out of its wrapping.

Every wrapping becomes the same plain row, with the `url` of the call's API, the `request` as the
client sent it, and the `response`. `apis.py` takes the second step.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..traces.console import Line
from ..traces.fields import Fields, fields_of
from ..traces.files import JsonRow, json_rows
from ..traces.unreadable import Unreadable
from .apis import ANTHROPIC, CHAT, COMPLETIONS, RESPONSES, generates_no_text
from .chat import Json
from .server_log import ServerLog, is_log_record
from .spans import Spans, has_spans

# By LiteLLM's `call_type`. The type of an asynchronous call starts with another "a".
_LITELLM_APIS = {
    "completion": CHAT,
    "text_completion": COMPLETIONS,
    "responses": RESPONSES,
    "anthropic_messages": ANTHROPIC,
}
_LITELLM_REDACTED = "redacted-by-litellm"
_HTTP_BODIES = ("request", "body", "response")


def read_calls(
    path: Path, progress: Callable[[float], None] = lambda done: None
) -> Iterator[Fields | Unreadable]:
    """Yield the calls in a file, in any mix of wrappings. Any other row is yielded as it is."""
    for fields in fields_of(_unwrapped(json_rows(path, progress))):
        if isinstance(fields, Unreadable) or not generates_no_text(fields):
            yield fields


def _unwrapped(rows: Iterable[JsonRow | Line | Unreadable]) -> Iterator[JsonRow | Unreadable]:
    server_log = ServerLog()
    spans = Spans()
    for row in rows:
        if isinstance(row, Unreadable):
            yield row
        elif isinstance(row, Line):
            yield from server_log.take_line(row)
        elif is_log_record(row.values):
            yield from server_log.take_record(row)
        elif has_spans(row.values):
            yield from spans.take(row)
        elif payload := _litellm_payload(row.values):
            yield from _from_litellm(row.place, payload)
        else:
            _parse_http_bodies(row.values)
            yield row
    yield from server_log.finish()
    yield from spans.finish()


def _litellm_payload(row: Json) -> Json | None:
    payload = row.get("standard_logging_object", row)
    return payload if isinstance(payload, dict) and "call_type" in payload else None


def _from_litellm(place: str, payload: Json) -> Iterator[JsonRow | Unreadable]:
    """LiteLLM logs the prompt of every API as `messages`, and every reply much as a chat's."""
    call_type = str(payload["call_type"])
    url = _LITELLM_APIS.get(call_type) or _LITELLM_APIS.get(call_type.removeprefix("a"))
    if "pass" in call_type:
        yield Unreadable(place, "LiteLLM passed it through, and such payloads are not read")
    if url is None or payload.get("cache_hit") is True:  # no text was generated for this call
        return
    messages = payload.get("messages")
    first = messages[0] if isinstance(messages, list) and messages else None
    first_content = first.get("content") if isinstance(first, dict) else messages
    if first_content == _LITELLM_REDACTED:
        yield Unreadable(place, "LiteLLM redacted its prompt. Unset turn_off_message_logging")
        return
    row = {**payload, "url": url, "timestamp": payload.get("startTime")}
    if url == COMPLETIONS:
        row |= {"messages": None, "prompt": first_content}
    elif url == RESPONSES:
        row |= {"messages": None, "input": messages}
        for part, key in (("response", "id"), ("model_parameters", "previous_response_id")):
            if isinstance(row.get(part), dict):
                row[part] = {**row[part], key: _servers_own_id(row[part].get(key))}
    yield JsonRow(place, row)


def _servers_own_id(response_id: Any) -> Any:
    """LiteLLM hides a reply's id in base64, after the name of the server that gave the reply."""
    with contextlib.suppress(ValueError):
        decoded = base64.b64decode(str(response_id).removeprefix("resp_")).decode()
        if decoded.startswith("litellm:"):
            return decoded.rpartition("response_id:")[2]
    return response_id


def _parse_http_bodies(row: Json) -> None:
    """A proxy may log a body as text. A text that is no API's body stays as it is."""
    for key in _HTTP_BODIES:
        text = row.get(key)
        if not isinstance(text, str):
            continue
        if text.startswith(("event: ", "data: ")):
            row[key] = _from_stream(text)
        elif text.startswith("{"):
            body = _json_object(text)
            # A reply's own text may be JSON too, as with structured output.
            if key != "response" or "url" in row or "choices" in body or "usage" in body:
                row[key] = body or text


def _from_stream(events: str) -> Json:
    """A streamed reply. Only the Responses API repeats the whole reply. The others give usage."""
    reply: Json = {}
    usage: Json = {}
    for line in events.split("\n"):
        if not line.startswith("data: "):
            continue
        event = _json_object(line.removeprefix("data: "))
        if isinstance(event.get("response"), dict):
            reply = event["response"]
        for part in (event, event.get("message"), event.get("response")):
            if isinstance(part, dict) and isinstance(part.get("usage"), dict):
                usage |= part["usage"]
    return {**reply, "usage": usage}


def _json_object(text: str) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
