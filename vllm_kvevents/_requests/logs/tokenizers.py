"""Turns a request's text into tokens, with `transformers` or on a vLLM server."""

import http.client
import os
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

import msgspec

from ..._errors import UserError
from ..._extras import require
from ..._recording.capacities import parse_capacities
from ..._subscribe import http_client
from ..._subscribe.addresses import server_root
from ..._subscribe.credentials import authorization, cause_of_status
from ..._subscribe.source import Source
from ..._text import printable
from . import chat
from .chat import Json

_TIMEOUT_SECONDS = 120
_MAX_REPLY_BYTES = 1 << 27
_MAX_CAUSE_CHARS = 200
_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class Tokenizer(Protocol):
    """Raises `UserError` if it can serve no request at all."""

    def tokenize(self, request: Json) -> list[int]:
        """As vLLM's /tokenize, for a `prompt` or for `messages`. ValueError if it is refused."""

    def block_size(self) -> int | None:
        """That of its engine, if it has one and that says."""


def open_tokenizer(name: str) -> Tokenizer:
    """That of a vLLM server's URL, of a model's folder, or of a model on Hugging Face."""
    return _Server(name) if name.lower().startswith(("http://", "https://")) else _Model(name)


class _Model:
    def __init__(self, name: str) -> None:
        require("transformers", extra="tokenizer")
        require("jinja2", extra="tokenizer")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it asks for torch
        from transformers import AutoTokenizer

        self._name = name
        self._takes_parts: dict[str, bool] = {}  # by template
        path = Path(name).expanduser()
        if name.startswith((".", "/", "~")) and not path.exists():
            raise UserError(f"cannot load a tokenizer from {name}: there is no such folder")
        source = str(path.parent if path.is_file() else path) if path.exists() else name
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"cannot load a tokenizer from {name}: {_cause(error)}") from None

    def block_size(self) -> None:
        return None

    def tokenize(self, request: Json) -> list[int]:
        text = self._render(request) if "messages" in request else request["prompt"]
        encoded = self._tokenizer(text, add_special_tokens=request["add_special_tokens"])
        return list(encoded["input_ids"])

    def _render(self, request: Json) -> str:
        arguments = chat.template_arguments(request)
        try:
            template = self._tokenizer.get_chat_template(tools=arguments["tools"])
        except ValueError:
            raise UserError(
                f"{self._name} has no chat template. Give --tokenizer the URL of its server"
            ) from None
        if template not in self._takes_parts:
            self._takes_parts[template] = self._goes_through_parts(template)
        messages = chat.conversation(
            request["messages"],
            takes_parts=self._takes_parts[template],
            knows_developer='"developer"' in template or "'developer'" in template,
        )
        return self._apply(template, messages, arguments)

    def _goes_through_parts(self, template: str) -> bool:
        """One that does not fails on a list of parts, or prints it as Python would."""
        parts = [{"type": "text", "text": text} for text in ("first part", "second part")]
        try:
            text = self._apply(template, [{"role": "user", "content": parts}], {})
        except ValueError:
            return False
        return "second part" in text and not any(f"part{quote}}}" in text for quote in "'\"")

    def _apply(self, template: str, messages: list[Json], arguments: Json) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, **arguments
                )
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refuses it: {_cause(error)}") from None


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Server:
    def __init__(self, url: str) -> None:
        try:
            server = Source(url)
            self._credentials = authorization(server)
        except ValueError as error:
            raise UserError(f"--tokenizer: {error}") from None
        self._root = server_root(server.address)

    def block_size(self) -> int | None:
        metrics = self._fetch("/metrics").body.decode(errors="replace")
        return next((each.block_size for each in parse_capacities(metrics).values()), None)

    def tokenize(self, request: Json) -> list[int]:
        reply = self._fetch("/tokenize", msgspec.json.encode(request))
        if reply.status in _REFUSALS:
            raise ValueError(f"the server refuses it with HTTP {reply.status}")
        if reply.status != HTTPStatus.OK:
            cause = cause_of_status(reply.status, sent_credentials=self._credentials is not None)
            raise UserError(f"--tokenizer: /tokenize gives HTTP {reply.status}. {cause}")
        try:
            return msgspec.json.decode(reply.body, type=_Tokenized).tokens
        except msgspec.DecodeError:
            raise UserError("--tokenizer: the reply of /tokenize is not vLLM's") from None

    def _fetch(self, path: str, body: bytes | None = None) -> http_client.Reply:
        try:
            return http_client.fetch(
                self._root + path, self._credentials, _TIMEOUT_SECONDS, _MAX_REPLY_BYTES, body
            )
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = (
                "its reply is not HTTP" if isinstance(error, http.client.HTTPException) else error
            )
            raise UserError(f"--tokenizer: the server cannot be reached: {cause}") from None


def _cause(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:_MAX_CAUSE_CHARS])
