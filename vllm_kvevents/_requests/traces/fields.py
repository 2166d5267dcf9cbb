"""The fields of a trace's or a log's rows, under all the names that they go by."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec

from ..._text import printable
from ..bounded import clip
from .console import Line
from .files import JsonRow, json_rows
from .unreadable import Unreadable

if TYPE_CHECKING:
    from ..request import RequestFacts

# Each field, with the names that rows use for it. If a row has two of the names, the earlier name
# wins. A dot leads into an object. A field that is not listed has only its own name.
NAMES = {
    "hash_ids": "hash_ids block_ids replay.input_sequence_hashes",
    "block_size": "block_size replay.trace_block_size",
    "input_length": "replay.input_length input_length input_tokens input_toks prompt_tokens "
    "usage.prompt_tokens response.usage.prompt_tokens "
    "usage.input_tokens response.usage.input_tokens",
    "output_length": "output_length output_tokens output_toks completion_tokens "
    "usage.completion_tokens response.usage.completion_tokens "
    "usage.output_tokens response.usage.output_tokens",
    "cached_tokens": "cached_tokens usage.prompt_tokens_details.cached_tokens "
    "response.usage.prompt_tokens_details.cached_tokens "
    "usage.input_tokens_details.cached_tokens response.usage.input_tokens_details.cached_tokens "
    "usage.cache_read_input_tokens response.usage.cache_read_input_tokens",
    "cache_creation_tokens": "usage.cache_creation_input_tokens "
    "response.usage.cache_creation_input_tokens",
    "timestamp": "request_received_ms arrival_time_ns timestamp created_time created "
    "response.created response.created_at",
    "delay": "delay delay_ms",
    "session_id": "session_id agent_context.session_id headers.X-Session-ID headers.x-session-id "
    "extra_headers.X-Session-ID extra_headers.x-session-id vllm_xargs.session_id",
    "tag": "vllm_xargs.kvevents_tag",
    "server": "worker.prefill_worker_id instance_id",
    "model": "model response.model",
    "request_id": "request_id custom_id response.id",
    "reply_id": "response.id",
    "custom_id": "custom_id",
    "prompt": "prompt text_input",
    "prompt_token_ids": "prompt_token_ids input_tok_ids input_ids token_ids "
    "response.prompt_token_ids",
    "output_token_ids": "output_token_ids output_tok_ids output_ids",
    "response": "response reply completion",
    "choices": "choices response.choices",
    "status_code": "status_code response.status_code",
    "error": "error response.error error_str",
}
# The keys inside these objects are read as keys of the row itself.
_WRAPPERS = frozenset(("event", "request", "body", "extra_body", "model_parameters"))
_SECONDS_PER_TICK = {
    "request_received_ms": 1e-3,
    "arrival_time_ns": 1e-9,
    "created": 1.0,
    "response.created": 1.0,
    "response.created_at": 1.0,
}
# Some files list the tokens under a name that other files use for the number of tokens.
_IF_LISTED = {"input_length": "prompt_token_ids", "output_length": "output_token_ids"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Milliseconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]

_CHOICES = {field: names.split() for field, names in NAMES.items()}
_FIELDS_BY_NAME = {
    name: [field for field in _CHOICES if name in _CHOICES[field]]
    for name in (*NAMES, *" ".join(NAMES.values()).split())
}
_OBJECTS = {name[: dot.start()] for name in _FIELDS_BY_NAME for dot in re.finditer(r"\.", name)}


class Facts(msgspec.Struct, kw_only=True, gc=False):
    """What a row of a trace or a log may say of its request, besides the prompt."""

    request_id: str | int | None = None
    session_id: int | str | None = None
    model: str | None = None
    tag: int | str | None = None
    server: int | str | None = None
    input_length: Size | None = None
    output_length: Size | None = None
    cached_tokens: Size | None = None
    timestamp: int | float | None = None
    seconds_per_tick: float | None = None  # if the timestamp's name or spelling tells
    prefill_wait_time_ms: _Milliseconds | None = None
    ttft_ms: _Milliseconds | None = None
    total_time_ms: _Milliseconds | None = None

    def __post_init__(self) -> None:
        if self.timestamp is not None and not abs(self.timestamp) < 1 << 64:
            raise ValueError("field timestamp: it is no time")

    def describe(self, request: "RequestFacts", arrived_at: float | None) -> None:
        """Copy the row's names, times and reported hit to the request."""
        request.session = _name(self.session_id)
        request.model = _name(self.model)
        request.tag = _name(self.tag)
        request.server = _name(self.server)
        request.measured_hit_tokens = self.cached_tokens
        request.arrived_at = arrived_at
        request.admitted_at = _after(arrived_at, self.prefill_wait_time_ms)
        request.first_token_at = _after(arrived_at, self.ttft_ms)
        request.ended_at = _after(arrived_at, self.total_time_ms)


def _name(value: int | str | None) -> str | None:
    return None if value in (None, "") else clip(str(value))


def _after(start: float | None, milliseconds: float | None) -> float | None:
    return None if start is None or milliseconds is None else start + milliseconds / 1000


class Fields:
    """One row, with its fields under their standard names.

    Attributes:
        place: where the row is in its file, such as "line 3".
        values: the values, by the keys of `NAMES`. A null, NaN or infinite value is left out.
        names: for each key of `NAMES` that the row has, the name that the row uses.
    """

    def __init__(self, place: str, row: dict[str, Any]) -> None:
        self.place = place
        self.values: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self._take(row, "")
        for count, tokens in _IF_LISTED.items():
            if isinstance(self.values.get(count), list):
                self.values[tokens] = self.values.pop(count)
                self.names[tokens] = self.names.pop(count)
        self._read_time()

    def as_struct(self, kind: type[T]) -> T:
        """The row as a struct, without the fields that the struct lacks.

        Raises:
            ValueError: a field is wrong. The message uses the row's own name for the field.
        """
        try:
            return msgspec.convert(self.values, kind, strict=False)
        except (msgspec.ValidationError, RecursionError) as error:
            message = printable(str(error))
        if wrong := re.fullmatch(r"(?P<problem>.*) - at `\$\.(?P<field>\w+)(?P<part>.*)`", message):
            name = self.names.get(wrong["field"], wrong["field"])
            message = f"field {name}{wrong['part']}: {wrong['problem']}"
        elif missing := re.fullmatch(r"Object missing required field `(?P<field>.*)`", message):
            message = f"field {missing['field']}: it is missing"
        raise ValueError(message)

    def _take(self, part: dict[str, Any], prefix: str) -> None:
        for key, value in part.items():
            name = prefix + key
            if value is None or (type(value) is float and not math.isfinite(value)):
                continue
            if value == "" and key == "session_id":  # LiteLLM writes this beside the real id
                continue
            if type(value) is dict and key in _WRAPPERS:
                self._take(value, prefix)
            elif type(value) is dict and name in _OBJECTS:
                self._take(value, name + ".")
            elif name not in _FIELDS_BY_NAME:
                self.values[name] = value
            else:
                for field in _FIELDS_BY_NAME[name]:
                    rank = _CHOICES[field].index
                    if field not in self.names or rank(name) < rank(self.names[field]):
                        self.values[field] = value
                        self.names[field] = name

    def _read_time(self) -> None:
        time = self.values.get("timestamp")
        self.values["seconds_per_tick"] = _SECONDS_PER_TICK.get(self.names.get("timestamp", ""))
        if isinstance(time, str) and _ISO_DATE.match(time):
            with contextlib.suppress(ValueError):  # `as_struct` then refuses the text
                moment = datetime.fromisoformat(time)
                self.values["timestamp"] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
                self.values["seconds_per_tick"] = 1.0


def read_fields(
    path: Path, progress: Callable[[float], None] = lambda done: None
) -> Iterator[Fields | Unreadable]:
    """Yield the fields of each JSON row in the file."""
    return fields_of(json_rows(path, progress))


def fields_of(rows: Iterable[JsonRow | Line | Unreadable]) -> Iterator[Fields | Unreadable]:
    """Yield each JSON row's fields. Of Dynamo's events, only the end of a request is a row."""
    for row in rows:
        if not isinstance(row, JsonRow):
            if isinstance(row, Unreadable):
                yield row
            continue
        try:
            fields = Fields(row.place, row.values)
        except RecursionError:
            yield Unreadable(row.place, "it is nested too deeply")
            continue
        is_dynamos = str(fields.values.get("schema")).startswith("dynamo.")
        if not is_dynamos or fields.values.get("event_type", "request_end") == "request_end":
            yield fields
