"""The tokenizer of a vLLM server, over HTTP."""

import http.client
from http import HTTPStatus
from typing import TypeVar

import msgspec

from ..._errors import UserError
from ..._recording.capacities import parse_capacities
from ..._subscribe import http_client
from ..._subscribe.addresses import server_root
from ..._subscribe.http_client import authorization, cause_of_status
from ..._subscribe.source import Source
from .chat import Json

_TIMEOUT_SECONDS = 120
_MAX_REPLY_BYTES = 1 << 27
_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)

T = TypeVar("T")


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Detokenized(msgspec.Struct):
    prompt: str


class ServerTokenizer:
    """Each method raises a `UserError` if the server cannot serve it."""

    def __init__(self, url: str) -> None:
        try:
            server = Source(url)
            self._credentials = authorization(server)
        except ValueError as error:
            raise UserError(f"--tokenizer: {error}") from None
        self._root = server_root(server.address)

    def block_size(self) -> int | None:
        """That of its engine, if /metrics gives it."""
        metrics = self._fetch("/metrics").body.decode(errors="replace")
        return next((each.block_size for each in parse_capacities(metrics).values()), None)

    def tokenize(self, request: Json) -> list[int]:
        """The tokens of a `prompt` or of `messages`. ValueError if the server refuses this one."""
        reply = self._fetch("/tokenize", msgspec.json.encode(request))
        if reply.status in _REFUSALS:
            raise ValueError(f"the server refuses it with HTTP {reply.status}")
        return self._read("/tokenize", reply, _Tokenized).tokens

    def detokenize(self, token_ids: list[int]) -> str:
        """Their text, with any special tokens."""
        reply = self._fetch("/detokenize", msgspec.json.encode({"tokens": token_ids}))
        return self._read("/detokenize", reply, _Detokenized).prompt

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
