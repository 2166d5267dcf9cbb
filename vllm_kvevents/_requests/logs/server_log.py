"""The calls in the log of `vllm serve --enable-log-requests`.

One call is spread over several lines, among the lines of other calls:

    Request ID JSON body: {...}                          at VLLM_REQUEST_BODY_LOG_LEVEL
    Request ID details: ... prompt_token_ids: [...]      at DEBUG
    Received request ID: params: ...                     once the engine gets the request
    Generated response ID details: output_token_ids: ... at DEBUG, with --enable-log-outputs
    Generated response ID: output: '...', ...            with --enable-log-outputs

A call in Anthropic's form is logged as the chat that vLLM made of it.
"""

import ast
import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from ..traces.console import VLLM_LINE, Line
from ..traces.files import JsonRow, parse_row
from ..traces.unreadable import Unreadable
from .apis import CHAT, RESPONSES
from .chat import Json

_BODY = re.compile(r"Request (?P<id>.+?) JSON body: ")
_DETAILS = re.compile(r"Request (?P<id>.+?) details: prompt: ")
_RECEIVED = re.compile(r"Received request (?P<id>.+?): params: (?P<params>\w+)")
_REPLY = re.compile(
    r"Generated response (?P<id>.+?)(?: \(streaming (?P<stream>delta|complete)\))?"
    r"(?: details: output_token_ids: (?P<tokens>.*)|: output: (?P<text>.*), finish_reason: "
    r"(?P<finish_reason>\w+))"
)
_REFUSAL = re.compile(r'"POST /\S+ HTTP/[\d.]+" [45]\d\d')
_PROCESS = re.compile(r"pid=\d+")
_TOKENS = re.compile(r"[\[(]([\d, ]+)[\])]")
# The engine's id for a completion or a response ends with the index of one of the call's prompts.
_ENGINE_ID = re.compile(r"(?P<completion>cmpl-.*)-\d+|(?!chatcmpl-)(?P<response>.*)_\d+")
_GENERATING_PARAMS = ("SamplingParams", "BeamSearchParams")
_MAX_OPEN_CALLS = 4096  # a call waits for its reply until this many more calls have begun
_MAX_RENDERING_SECONDS = 5
_NO_PROMPT = (
    "vLLM logged no prompt for it. Start vLLM with VLLM_REQUEST_BODY_LOG_LEVEL=INFO and "
    "--enable-log-requests"
)


@dataclass(eq=False)
class _ServedCall:
    """What the lines of one call have said so far.

    Attributes:
        place: the call's first line.
        process: the container and the process that wrote the lines.
        time: the time of the first line.
        id: the id that the client saw. Until the engine gets the call, the body's id.
        body: the request's JSON, not yet parsed.
        prompts: the token ids of each prompt, not yet parsed.
        choices: the replies.
        is_received: the engine got the call.
        may_be_refused: the server sent an error while the call waited for the engine.
    """

    place: str
    process: str
    time: float | None
    id: str
    body: str | None = None
    prompts: list[str] = field(default_factory=list)
    choices: list[Json] = field(default_factory=list)
    is_received: bool = False
    may_be_refused: bool = False


def is_log_record(row: Json) -> bool:
    """Whether the row is a line of a log that was written as JSON."""
    return "levelname" in row and isinstance(row.get("message"), str)


class ServerLog:
    """Takes the lines of one file, and yields a row for each call that the engine got."""

    def __init__(self) -> None:
        self._calls: deque[_ServedCall] = deque()  # in the order of their first lines
        self._unclaimed: list[_ServedCall] = []  # bodies that no engine request has matched yet
        self._by_id: dict[tuple[str, str], _ServedCall] = {}
        self._has_received_lines = False

    def take_line(self, line: Line) -> Iterator[JsonRow | Unreadable]:
        """Read a line of text, and yield the calls that have waited long enough."""
        text = (line.text or "").rstrip()
        start = VLLM_LINE.match(text)
        if start is None:
            self._note_refusal(text)
            return
        process = (line.source or "") + "".join(_PROCESS.findall(start["prefix"]))
        self._take(f"line {line.number}", process, start["time"], text[start.end() :])
        yield from self._oldest_calls(keep=_MAX_OPEN_CALLS)

    def take_record(self, row: JsonRow) -> Iterator[JsonRow | Unreadable]:
        """Like `take_line`, for a row of which `is_log_record` holds."""
        time = re.search(r"\d\d-\d\d \d\d:\d\d:\d\d", str(row.values.get("asctime")))
        process = str(row.values.get("process"))
        self._take(row.place, process, time[0] if time else "", row.values["message"])
        yield from self._oldest_calls(keep=_MAX_OPEN_CALLS)

    def finish(self) -> Iterator[JsonRow | Unreadable]:
        """Yield the remaining calls, at the end of the file."""
        return self._oldest_calls(keep=0)

    def _take(self, place: str, process: str, time: str, message: str) -> None:
        if body := _BODY.match(message):
            if body["id"] != "N/A":  # /tokenize and its like have no id
                call = _ServedCall(place, process, _seconds(time), body["id"])
                call.body = message[body.end() :]
                self._calls.append(call)
                self._unclaimed.append(call)
        elif details := _DETAILS.match(message):
            if not details["id"].startswith("tokenize-"):
                call = self._call_of(details["id"], place, process, _seconds(time))
                call.prompts.append(message.rpartition(", prompt_token_ids: ")[2])
        elif received := _RECEIVED.match(message):
            self._has_received_lines = True
            if received["params"] in _GENERATING_PARAMS:
                call = self._call_of(received["id"], place, process, _seconds(time))
                call.is_received = True
        elif reply := _REPLY.fullmatch(message):
            if reply["stream"] != "delta" and (process, reply["id"]) in self._by_id:
                _add_reply(self._by_id[process, reply["id"]].choices, reply)
        else:
            self._note_refusal(message)

    def _call_of(self, engine_id: str, place: str, process: str, time: float | None) -> _ServedCall:
        """The call that an engine's request belongs to."""
        parts = _ENGINE_ID.fullmatch(engine_id)
        call_id = (parts["completion"] or parts["response"]) if parts else engine_id
        call = self._by_id.get((process, call_id))
        is_first_prompt = call_id == engine_id or engine_id.endswith(("-0", "_0"))
        if call is not None and not (call.is_received and is_first_prompt):  # ids can recur
            return call
        call = self._claim_body(call_id, process, time)
        if call is None:
            call = _ServedCall(place, process, time, call_id)
            self._calls.append(call)
        call.id = call_id
        self._by_id[process, call_id] = call
        return call

    def _claim_body(self, call_id: str, process: str, time: float | None) -> _ServedCall | None:
        """The body with the call's id.

        An X-Request-Id header replaces the id of a chat or a completion after the body was logged.
        Such a call gets the oldest body that may still be waiting for the engine.
        """
        bodies = [call for call in self._unclaimed if call.process == process]
        api = call_id.partition("-")[0]
        matches = [call for call in bodies if f"-{call_id}".endswith(f"-{call.id}")]
        if not matches and api in ("chatcmpl", "cmpl"):
            key = '"messages":' if api == "chatcmpl" else '"prompt":'
            bodies = [call for call in bodies if key in (call.body or "")]
            matches = [call for call in bodies if _may_be_waiting(call, time)] or bodies[-1:]
        if not matches:
            return None
        self._unclaimed.remove(matches[0])
        return matches[0]

    def _note_refusal(self, text: str) -> None:
        if self._unclaimed and _REFUSAL.search(text):
            self._unclaimed[-1].may_be_refused = True

    def _oldest_calls(self, keep: int) -> Iterator[JsonRow | Unreadable]:
        while len(self._calls) > keep:
            call = self._calls.popleft()
            if self._by_id.get((call.process, call.id)) is call:
                del self._by_id[call.process, call.id]
            if call in self._unclaimed[:1]:
                del self._unclaimed[0]
            # A file with no such lines was filtered, so the file cannot show a refused call.
            if call.is_received or not self._has_received_lines:
                yield _as_row(call)


def _may_be_waiting(call: _ServedCall, now: float | None) -> bool:
    return not call.may_be_refused and (now or 0) - (call.time or 0) <= _MAX_RENDERING_SECONDS


def _add_reply(choices: list[Json], reply: re.Match[str]) -> None:
    """Add a reply's line. The line with the token ids, if any, comes before that with the text."""
    if reply["tokens"] is not None:
        choices.append({"token_ids": _token_ids(reply["tokens"])})
        return
    if not choices or "finish_reason" in choices[-1]:
        choices.append({})
    choice = choices[-1]
    is_known = reply["finish_reason"] != "streaming_complete"
    choice["finish_reason"] = reply["finish_reason"] if is_known else None
    if reply["text"].startswith(("'", '"')):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            text = ast.literal_eval(reply["text"])
            if isinstance(text, str) and not text.startswith("[tool_calls: "):  # vLLM's summary
                choice["text"] = text


def _as_row(call: _ServedCall) -> JsonRow | Unreadable:
    request: Json = {}
    if call.body is not None:
        parsed = parse_row(call.place, call.body)
        if isinstance(parsed, Unreadable):
            return Unreadable(call.place, "its body is cut short, as by vLLM's --max-log-len")
        request = parsed.values
    prompts = [_token_ids(prompt) for prompt in call.prompts]
    if len(prompts) == 1 and prompts[0]:
        request["prompt_token_ids"] = prompts[0]
        if "input" in request:  # the tokens include the turns that the server had stored
            request |= {"input": None, "previous_response_id": None}
    elif prompts and all(prompts):
        request = {**request, "prompt": prompts}
    if not request:
        return Unreadable(call.place, _NO_PROMPT)
    request["request_id"] = call.id
    row: Json = {"request": request, "timestamp": call.time, "choices": call.choices or None}
    if "messages" in request:
        row["url"] = CHAT
    elif "input" in request and (call.is_received or call.id.startswith("resp_")):
        row["url"] = RESPONSES
    return JsonRow(call.place, row)


def _token_ids(text: str) -> list[int] | None:
    """The numbers of the list or the tuple that `text` starts with."""
    listed = _TOKENS.match(text)
    with contextlib.suppress(ValueError):
        return json.loads(f"[{listed[1].rstrip(',')}]") if listed else None
    return None


@lru_cache(maxsize=16)
def _seconds(time: str) -> float | None:
    """vLLM logs neither the year nor the zone. Take the latest such time, in UTC."""
    latest = datetime.now(UTC) + timedelta(days=1)
    for year in range(latest.year, latest.year - 5, -1):  # back to a year with February 29
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(f"{year}-{time}+00:00")
            if moment <= latest:
                return moment.timestamp()
    return None
