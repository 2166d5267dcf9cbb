"""Turns a request's text into tokens, with `transformers` or on a vLLM server."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..._errors import UserError, require
from ..._text import printable
from . import chat
from .chat import Json

if TYPE_CHECKING:
    from .server_tokenizer import ServerTokenizer

_MAX_CAUSE_CHARS = 200


class Tokenizer(Protocol):
    """Raises `UserError` if it can serve no request at all."""

    def tokenize(self, request: Json) -> list[int]:
        """As vLLM's /tokenize, for a `prompt` or for `messages`. ValueError if it is refused."""

    def block_size(self) -> int | None:
        """That of its engine, if it has one and that says."""


def open_tokenizer(name: str) -> Tokenizer:
    """That of a vLLM server's URL, of a model's folder, or of a model on Hugging Face."""
    return server_tokenizer(name) or _Model(name)


def server_tokenizer(name: str) -> "ServerTokenizer | None":
    """That of the vLLM server at this URL, if it is one."""
    if not name.lower().startswith(("http://", "https://")):
        return None
    from .server_tokenizer import ServerTokenizer  # HTTP is slow to import

    return ServerTokenizer(name)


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


def _cause(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:_MAX_CAUSE_CHARS])
