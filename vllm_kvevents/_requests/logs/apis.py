"""The second step in reading a log: turns each API's call into the chat that vLLM would render."""

from typing import Any

from ..traces.fields import Fields
from . import anthropic_api, responses_api
from .chat import Json
from .tokenizers import Tokenizer

# The APIs, by the ends of their URLs.
CHAT = "/chat/completions"
COMPLETIONS = "/completions"
RESPONSES = "/responses"
ANTHROPIC = "/messages"

_OTHER_ROUTES = (
    *("/count_tokens", "/input_tokens", "/tokenize", "/detokenize", "/render"),
    *("/embeddings", "/rerank", "/score", "/classify", "/pooling"),
)
_RESPONSES_KEYS = ("model", "instructions", "previous_response_id", "max_output_tokens", "tools")
_EMBEDDING_KEYS = ("encoding_format", "dimensions", "response.data")
_ANTHROPIC_KEYS = ("system", "stop_sequences", "output_config", "response.stop_reason")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "image", "redacted_thinking")


def generates_no_text(fields: Fields) -> bool:
    """Whether the call's URL is for other work, such as counting tokens or embedding."""
    return "url" in fields.values and _route(fields).endswith(_OTHER_ROUTES)


def is_responses_call(fields: Fields) -> bool:
    """Whether the call is to the Responses API. Embeddings and data sets have an `input` too."""
    values = fields.values
    if "input" not in values or "messages" in values:
        return False
    if "url" in values:
        return _route(fields).endswith(RESPONSES)
    if not values.keys().isdisjoint(_EMBEDDING_KEYS):
        return False
    if isinstance(values["input"], str):
        return not values.keys().isdisjoint(_RESPONSES_KEYS)
    return bool(_objects(values["input"]))


def _is_anthropic_call(fields: Fields) -> bool:
    """With no URL and none of these signs, a call renders the same in either API."""
    values = fields.values
    if "messages" not in values or _route(fields).endswith(CHAT):
        return False
    if _route(fields).endswith(ANTHROPIC) or not values.keys().isdisjoint(_ANTHROPIC_KEYS):
        return True
    if any("input_schema" in tool for tool in _objects(values.get("tools"))):
        return True
    return any(
        block.get("type") in _ANTHROPIC_BLOCKS or "signature" in block
        for message in _objects(values["messages"])
        for block in _objects(message.get("content"))
    )


def previous_id(fields: Fields) -> str | None:
    """The id of the reply that the call continues, if any."""
    previous = fields.values.get("previous_response_id")
    return str(previous) if previous else None


def reply_id(fields: Fields) -> str:
    """The id by which a later call can continue this call."""
    values = fields.values
    return str(values.get("reply_id") or values.get("id") or values.get("request_id"))


class ChatConverter:
    """Converts the calls of one log.

    Args:
        tokenizer: shows how the model's chat template takes Anthropic's calls.
        continued: the ids of the replies that later calls continue.
    """

    def __init__(self, tokenizer: Tokenizer | None, continued: set[str]) -> None:
        self._template = anthropic_api.TemplateTraits(tokenizer)
        self._continued = continued
        self._conversations: dict[str, list[Json]] = {}  # each with its reply, by the reply's id

    def can_convert(self, fields: Fields) -> bool:
        """False if the call continues a reply that has not been converted yet."""
        previous = previous_id(fields)
        return previous is None or previous in self._conversations

    def convert(self, fields: Fields) -> None:
        """Rewrite the fields as those of a chat. A chat or a completion stays as it is.

        Raises:
            ValueError: vLLM would refuse the call, or the log lacks part of the prompt.
        """
        if not self.can_convert(fields):
            raise ValueError("the log lacks the reply that its `previous_response_id` names")
        values = fields.values
        if is_responses_call(fields):
            values |= responses_api.as_chat(fields)
        elif _is_anthropic_call(fields):
            values |= anthropic_api.as_chat(fields, self._template)
        if previous := previous_id(fields):
            values["messages"] = responses_api.continued(self._conversations[previous], values)
        if reply_id(fields) in self._continued and (turns := responses_api.with_reply(values)):
            self._conversations[reply_id(fields)] = turns


def _route(fields: Fields) -> str:
    return str(fields.values.get("url", "")).partition("?")[0].rstrip("/")


def _objects(listed: Any) -> list[Json]:
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
