"""The tokenizer of a vLLM server, over HTTP.

/tokenize ignores some fields of a chat request, and more fields in older releases. The server's
render route ignores none, but exists only under `--enable-scale-out`.
"""

import http.client
import json
import re
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from ..._errors import UserError
from ..._recording.capacities import parse_capacities
from ..._subscribe import http_client
from ..._subscribe.addresses import server_root
from ..._subscribe.http_client import authorization, cause_of_status
from ..._subscribe.source import Source
from .chat import LATE_SYSTEM_PROBE, Json, template_keywords

_TIMEOUT_SECONDS = 120
_MAX_REPLY_BYTES = 1 << 27
_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
_RENDER_ROUTE = "/v1/chat/completions/render"
_COUNT_ROUTE = "/v1/messages/count_tokens"
# The first release whose /tokenize handles each of these features.
_HARMONY_SINCE = (0, 33)
_RESPONSE_FORMAT_SINCE = (0, 34)
_EFFORT_AND_DOCUMENTS_SINCE = (0, 35)
_HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>")  # of gpt-oss's format
_HYBRID_LABEL = re.compile(r'[{,](mamba_block_size|sliding_window)="[0-9]')

T = TypeVar("T")


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Rendered(msgspec.Struct):
    token_ids: list[int]


class _Counted(msgspec.Struct):
    input_tokens: int


class _Detokenized(msgspec.Struct):
    prompt: str


class ServerTokenizer:
    """A `Tokenizer` that asks a server. A server that fails is a `UserError`."""

    def __init__(self, url: str) -> None:
        try:
            server = Source(url)
            self._credentials = authorization(server)
        except ValueError as error:
            raise UserError(f"--tokenizer: {error}") from None
        self._root = server_root(server.address)

    def block_size(self) -> int | None:
        """The engine's block size, if /metrics has it."""
        return next((rank.block_size for rank in parse_capacities(self._metrics).values()), None)

    def is_of_a_hybrid(self) -> bool:
        """Whether /metrics shows Mamba layers, or a window that all layers have."""
        return _HYBRID_LABEL.search(self._metrics) is not None

    @cached_property
    def _metrics(self) -> str:
        return self._fetch("/metrics").body.decode(errors="replace")

    def tokenize(self, request: Json) -> list[int]:
        """The tokens of a `prompt` or of `messages`. ValueError if the server refuses them."""
        if "messages" not in request:
            return self._tokenize(request)
        request = {**request, "messages": list(map(_in_plain_form, request["messages"]))}
        ignored = self._ignored_fields(request)
        if (ignored or self._lacks_harmony) and self._has_render_route:
            return self._post(_RENDER_ROUTE, request, _Rendered).token_ids
        if self._lacks_harmony:
            raise _cannot_render("does not render gpt-oss as its chat route does")
        if self._release < _EFFORT_AND_DOCUMENTS_SINCE:
            request = {**request, "chat_template_kwargs": template_keywords(request)}
        if not request.get("tools"):  # older releases would give the template an empty list
            request = {**request, "tools": None}
        tokens = self._tokenize(request)
        if ignored:
            # The few renderers that use these fields also take them as the template's keywords.
            keywords = {**request.get("chat_template_kwargs", {}), **ignored}
            if self._tokenize({**request, "chat_template_kwargs": keywords}) != tokens:
                raise _cannot_render(f"ignores {' and '.join(ignored)}, and its model does not")
        return tokens

    def detokenize(self, token_ids: list[int]) -> str:
        """The tokens' text, with any special tokens."""
        reply = self._fetch("/detokenize", msgspec.json.encode({"tokens": token_ids}))
        return self._read("/detokenize", reply, _Detokenized).prompt

    def keeps_late_system(self) -> bool:
        """Whether Anthropic's route counts as many tokens as the same messages have in a chat."""
        probe = {"messages": LATE_SYSTEM_PROBE}
        try:
            tokens = self._tokenize(probe)
        except ValueError:
            return False
        reply = self._fetch(_COUNT_ROUTE, msgspec.json.encode({**probe, "model": self._model}))
        if reply.status == HTTPStatus.NOT_FOUND:  # a render server has only the template to go by
            return True
        return self._read(_COUNT_ROUTE, reply, _Counted).input_tokens == len(tokens)

    @property
    def _model(self) -> str:
        found = re.search(rb'"id":\s*"([^"]*)', self._fetch("/v1/models").body)
        return found[1].decode(errors="replace") if found else "unknown"

    def _ignored_fields(self, request: Json) -> Json:
        """The request's fields that /tokenize drops, and that can change a prompt."""
        ignored = {}
        if "response_format" in request and self._release < _RESPONSE_FORMAT_SINCE:
            ignored["response_format"] = request["response_format"]
        if request.get("tools") and request.get("tool_choice", "auto") != "auto":
            ignored["tool_choice"] = request["tool_choice"]
        if request.get("tools") and request.get("parallel_tool_calls") is False:
            ignored["parallel_tool_calls"] = False
        return ignored

    @cached_property
    def _release(self) -> tuple[int, int]:
        """A server that does not give its release is taken to be old."""
        found = re.search(rb'"version":\s*"(\d{1,9})\.(\d{1,9})', self._fetch("/version").body)
        return (int(found[1]), int(found[2])) if found else (0, 0)

    @cached_property
    def _lacks_harmony(self) -> bool:
        """Whether the server has gpt-oss, and its /tokenize would apply the unused template."""
        if self._release >= _HARMONY_SINCE:
            return False
        probe = {"prompt": "".join(_HARMONY_TOKENS), "add_special_tokens": False}
        return len(self._tokenize(probe)) == len(_HARMONY_TOKENS)

    @cached_property
    def _has_render_route(self) -> bool:
        probe = {"messages": [{"role": "user", "content": "?"}]}
        status = self._fetch(_RENDER_ROUTE, json.dumps(probe).encode()).status
        return status == HTTPStatus.OK or status in _REFUSALS

    def _tokenize(self, request: Json) -> list[int]:
        return self._post("/tokenize", request, _Tokenized).tokens

    def _post(self, path: str, request: Json, kind: type[T]) -> T:
        reply = self._fetch(path, json.dumps(request).encode())
        if reply.status in _REFUSALS:
            raise ValueError(f"the server refuses it with HTTP {reply.status}")
        return self._read(path, reply, kind)

    def _fetch(self, path: str, body: bytes | None = None) -> http_client.HttpReply:
        try:
            return http_client.fetch(
                self._root + path, self._credentials, _TIMEOUT_SECONDS, _MAX_REPLY_BYTES, body
            )
        except (OSError, ValueError, http.client.HTTPException) as error:
            is_not_http = isinstance(error, http.client.HTTPException)
            cause = "its reply is not HTTP" if is_not_http else error
            raise UserError(f"--tokenizer: the server cannot be reached: {cause}") from None

    def _read(self, path: str, reply: http_client.HttpReply, kind: type[T]) -> T:
        if reply.status != HTTPStatus.OK:
            cause = cause_of_status(reply.status, sent_credentials=self._credentials is not None)
            raise UserError(f"--tokenizer: {path} gives HTTP {reply.status}. {cause}")
        try:
            return msgspec.json.decode(reply.body, type=kind)
        except (msgspec.DecodeError, ValueError):
            raise UserError(f"--tokenizer: the reply of {path} is not vLLM's") from None


def _in_plain_form(message: Json) -> Json:
    """The same message, with no null and with "text" as the type of each text.

    vLLM parses the lists of any other message lazily. Under --enable-log-requests, logging then
    uses the lists up, and /tokenize leaves out the tool calls or the text.
    """
    plain = {key: value for key, value in message.items() if value is not None}
    if isinstance(plain.get("content"), list):
        plain["content"] = list(map(_as_plain_part, plain["content"]))
    return plain


def _as_plain_part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    return part


def _cannot_render(problem: str) -> UserError:
    return UserError(
        f"--tokenizer: the real prompts cannot be had from this server. Its /tokenize {problem}. "
        "Give a server that runs with --enable-scale-out, or log each prompt's token ids"
    )
