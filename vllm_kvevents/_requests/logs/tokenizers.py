"""Turns text into tokens and back, with `transformers` or on a vLLM server."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ..._errors import UserError, require
from ..._text import printable
from . import chat
from .chat import Json

_MAX_CAUSE_CHARS = 200
_TOKENIZER_SUFFIXES = (".json", ".jinja", ".model", ".txt")
_HYBRID_LAYER_WORDS = ("sliding", "chunked", "compressed", "linear", "mamba", "conv")
_HYBRID_KEY_PREFIXES = ("attention_chunk_size", "linear_", "mamba_", "hybrid_")


class NeedsTokenizer(Exception):
    """A prompt is text, and no tokenizer was given."""


class Tokenizer(Protocol):
    """Text to tokens and back. A `UserError` means that no request at all can be served."""

    def tokenize(self, request: Json) -> list[int]:
        """As vLLM's /tokenize, for a `prompt` or for `messages`. ValueError for a bad request."""

    def detokenize(self, token_ids: list[int]) -> str:
        """The tokens' text, with any special tokens."""

    def block_size(self) -> int | None:
        """The block size of the tokenizer's server, if there is a server that gives one."""

    def is_of_a_hybrid(self) -> bool:
        """Whether the tokenizer's model is known to have layers without full attention."""

    def keeps_late_system(self) -> bool:
        """Whether vLLM leaves a later system message of an Anthropic call in its place."""


def open_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of a vLLM server's URL, a model's folder, a file or a Hugging Face name.

    A model's tokenizer is loaded again only after another tokenizer, or if its files changed.
    """
    if name.lower().startswith(("http://", "https://")):
        from .server_tokenizer import ServerTokenizer  # HTTP is slow to import

        return ServerTokenizer(name)
    return _cached_model(name, _file_versions(Path(name).expanduser()))


@functools.lru_cache(maxsize=1)
def _cached_model(name: str, file_versions: frozenset[tuple[str, int, int]]) -> "_Model":
    return _Model(name)


def _file_versions(path: Path) -> frozenset[tuple[str, int, int]]:
    """The path, size and time of each file in the tokenizer's folder."""
    versions = set()
    with contextlib.suppress(OSError):  # loading names the cause, and a hub's model has no folder
        for entry in os.scandir((path.parent if path.is_file() else path).resolve()):
            if entry.is_file() and entry.name.endswith(_TOKENIZER_SUFFIXES):
                versions.add((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
    return frozenset(versions)


def _load(name: str) -> Any:
    """The model's own tokenizer class, or else its tokenizer.json. No code of the model's runs."""
    require("transformers", extra="tokenizer")
    require("jinja2", extra="tokenizer")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or the import asks for torch
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not os.path.exists(path):
        raise UserError(f"cannot load a tokenizer from {name}: there is no such folder or file")
    is_file = os.path.isfile(path)
    source = str(path.parent if is_file else path) if os.path.exists(path) else name
    file = path if is_file else path / "tokenizer.json"
    loaders: list[Callable[[], Any]] = [
        lambda: AutoTokenizer.from_pretrained(source, trust_remote_code=False),
        lambda: PreTrainedTokenizerFast.from_pretrained(source),
        lambda: PreTrainedTokenizerFast(tokenizer_file=str(file)),
    ]
    if is_file and path.name != "tokenizer.json":  # the folder's tokenizer may be another one
        loaders.insert(0, loaders.pop())
    causes = []
    for load in loaders:
        try:
            tokenizer = load()
        except Exception as error:  # the library raises nothing narrower
            causes.append(_cause(error))
            continue
        # From a config.json alone, the library makes a tokenizer that has only special tokens.
        if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1:
            return tokenizer
        causes.append("it has no vocabulary")
    raise UserError(f"cannot load a tokenizer from {name}: {causes[0]}")


class _Model:
    def __init__(self, name: str) -> None:
        self._name = name
        self._takes_parts: dict[str, bool] = {}  # by template
        self._tokenizer = _load(name)

    def detokenize(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def block_size(self) -> None:
        return None

    def is_of_a_hybrid(self) -> bool:
        from transformers import PretrainedConfig

        path = Path(self._name).expanduser()
        source = str(path.parent if path.is_file() else path) if path.exists() else self._name
        try:
            config, _ = PretrainedConfig.get_config_dict(source)  # this runs no code of the model's
        except OSError:  # a tokenizer needs no config.json
            return False
        return _is_hybrid(config.get("text_config") or config)

    def keeps_late_system(self) -> bool:
        """As vLLM does, try the templates with and without tools, in a bare environment."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        templates = {self._template(tools=None), self._template(tools=[])}
        try:
            for template in templates:
                environment.from_string(template).render(
                    messages=chat.LATE_SYSTEM_PROBE, add_generation_prompt=False
                )
        except Exception:  # a template can raise anything
            return False
        return True

    def tokenize(self, request: Json) -> list[int]:
        text = self._render(request) if "messages" in request else request["prompt"]
        text.encode()  # a tool call's arguments can give a lone surrogate, which is a ValueError
        encoded = self._tokenizer(text, add_special_tokens=request["add_special_tokens"])
        return list(encoded["input_ids"])

    def _template(self, tools: list[Json] | None) -> str:
        try:
            return str(self._tokenizer.get_chat_template(tools=tools))
        except ValueError:
            raise UserError(
                f"{self._name} has no chat template. Give --tokenizer the URL of its server"
            ) from None

    def _render(self, request: Json) -> str:
        arguments = chat.template_arguments(request)
        template = self._template(arguments["tools"])
        if template not in self._takes_parts:
            self._takes_parts[template] = self._goes_through_parts(template)
        messages = chat.conversation(
            request["messages"],
            takes_parts=self._takes_parts[template],
            knows_developer='"developer"' in template or "'developer'" in template,
        )
        return self._apply(template, messages, arguments)

    def _goes_through_parts(self, template: str) -> bool:
        """Whether the template takes a list of parts. Other templates fail, or print the list."""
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


def _is_hybrid(config: Json) -> bool:
    """Whether a model's config.json has windows, chunks or Mamba states."""
    if layer_types := config.get("layer_types"):
        return any(word in str(layer_types) for word in _HYBRID_LAYER_WORDS)
    if any(config[key] for key in config if key.startswith(_HYBRID_KEY_PREFIXES)):
        return True
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    return isinstance(window, int) and 0 < window < config.get("max_position_embeddings", math.inf)


def _cause(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:_MAX_CAUSE_CHARS])
