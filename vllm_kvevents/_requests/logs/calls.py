"""One call in a log, and the tokens of the call's prompts and replies."""

import sys
from collections.abc import Iterator
from operator import ne
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ..._cache.layout import MAX_SIZE
from ..blocks import common_length
from ..traces.fields import Facts
from .chat import Json, with_reasoning, without_media
from .tokenizers import NeedsTokenizer, Tokenizer

_Tokens = list[Annotated[int, msgspec.Meta(ge=0, le=sys.maxunicode)]]
_MAX_SAMPLES = 16_384
_CHAT_FIELDS = (
    "tools",
    "documents",
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "response_format",
    "tool_choice",
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
)
# Two texts that stand in for media. Rendering with each text shows where the media are.
_STAND_IN = "[media 0]"
_OTHER_STAND_IN = "[media 1]"
# Two chats that differ only in the answer. The tokens that both have come from the template.
_ASK = {"role": "user", "content": "?"}
_ANSWERS = [{"role": "assistant", "content": text} for text in ("Yes", "No")]
# A reply can take more sampled tokens than its text does. A larger excess is hidden thinking.
_HIDDEN_SHARE = 0.25
_HIDDEN_TOKENS = 8


class _Choice(msgspec.Struct):
    index: int | None = None
    message: Json | None = None
    text: str | None = None
    token_ids: _Tokens | None = None
    finish_reason: str | None = None


class Call(Facts):
    """A chat or completion request, or a row of token ids, with what is known of its reply."""

    id: Any = None
    messages: list[Json] | None = None
    prompt: str | list[Any] | None = None
    prompt_token_ids: _Tokens | None = None
    n: Annotated[int, msgspec.Meta(ge=1)] = 1
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int = -1
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    logprobs: Any = None
    prompt_logprobs: int | None = None
    # For the chat template.
    tools: list[Json] | None = None
    documents: list[Json] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    response_format: Json | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # These fields mark a call that cannot be rendered.
    suffix: str | None = None
    prompt_embeds: Any = None
    # The reply.
    choices: tuple[_Choice, ...] = ()
    response: Any = None  # the reply's text, if the row has no `choices`
    output_token_ids: _Tokens | None = None
    status_code: int = 200
    error: Any = None

    @property
    def reported_tokens(self) -> int | None:
        """The prompt's length by the row's usage, or else by the row's own token ids."""
        if self.input_length is not None:
            return self.input_length
        token_ids = self.prompt_token_ids or self.prompt
        if isinstance(token_ids, list) and all(isinstance(token, int) for token in token_ids):
            return len(token_ids)
        return None

    @property
    def reads_cache(self) -> bool:
        """False if the call asks for the prompt's logprobs. vLLM then computes the whole prompt."""
        echoes_logprobs = self.echo and (self.messages is not None or self.logprobs is not None)
        return self.prompt_logprobs is None and not echoes_logprobs


class Sample(NamedTuple):
    """One reply to one prompt of a call. The engine runs each sample as a request.

    Attributes:
        suffix: the end of the request's id, if the call has several prompts.
        number: the index among the `n` samples of the prompt.
        prompt: the prompt's tokens.
        media: the position of each image, sound or video, by its digest.
        reply: the generated tokens that the engine computed, which are all but the last. None if
            the log lacks the reply.
        output_tokens: how many tokens were generated, if the log says.
        finish_reason: why the reply ended.
    """

    suffix: str
    number: int
    prompt: list[int]
    media: dict[str, int]
    reply: list[int] | None
    output_tokens: int | None
    finish_reason: str | None


class Renderer:
    """Turns one call into tokens. A ValueError says why the call cannot be rendered."""

    def __init__(self, call: Call, tokenizer: Tokenizer | None) -> None:
        self._call = call
        self._tokenizer = tokenizer
        self._messages, self._digests = without_media(call.messages or [], _STAND_IN)

    def samples(self) -> Iterator[Sample]:
        """Yield each sample of each prompt."""
        call = self._call
        prompts = self._prompts()
        choices = {
            place if choice.index is None else choice.index: choice
            for place, choice in enumerate(call.choices)
        }
        is_alone = len(prompts) * call.n == 1
        counted = call.output_length if is_alone else None  # the usage adds up all replies
        if len(prompts) * call.n > _MAX_SAMPLES or (counted or 0) > MAX_SIZE:
            raise ValueError(
                f"it has over {_MAX_SAMPLES:,} replies, or one over {MAX_SIZE:,} tokens"
            )
        bare_reply = self._bare_reply() if is_alone else _Choice()
        for index, whole in enumerate(prompts):
            prompt, media = self._truncated(whole, self._media(whole))
            if not prompt:
                raise ValueError("its prompt is empty")
            for sample in range(call.n):
                choice = choices.get(index * call.n + sample, bare_reply)
                reply, length = self._reply(choice, whole, counted)
                suffix = f"-{index}" if len(prompts) > 1 else ""
                yield Sample(suffix, sample, prompt, media, reply, length, choice.finish_reason)

    def _prompts(self) -> list[list[int]]:
        call = self._call
        if call.error or call.status_code >= 400:
            raise ValueError("its reply is an error")
        if call.prompt_token_ids and not self._digests:
            return [call.prompt_token_ids]
        if call.messages is not None:
            return [self._chat(self._messages)]
        if call.suffix or call.prompt_embeds:
            raise ValueError("it has a `suffix` or `prompt_embeds`")
        if call.prompt is None:
            raise ValueError("it has no `messages`, `prompt`, token ids or Responses `input`")
        is_several = isinstance(call.prompt, list) and any(
            isinstance(first, str | list) for first in call.prompt[:1]
        )
        try:
            prompts = msgspec.convert(
                call.prompt if is_several else [call.prompt], list[str | _Tokens]
            )
        except msgspec.ValidationError:
            raise ValueError("field prompt: it is neither text nor token ids") from None
        special = call.add_special_tokens is not False
        return [
            self._text(prompt, special) if isinstance(prompt, str) else prompt for prompt in prompts
        ]

    def _media(self, prompt: list[int]) -> dict[str, int]:
        if not self._digests:
            return {}
        other = self._chat(without_media(self._call.messages or [], _OTHER_STAND_IN)[0])
        places = [at for at, differs in enumerate(map(ne, prompt, other)) if differs]
        if len(places) != len(self._digests):  # the template drops or repeats some
            places = places[:1] * len(self._digests)
        media: dict[str, int] = {}
        for digest, place in zip(self._digests, places, strict=False):
            media[f"{digest} {place}" if digest in media else digest] = place
        return media

    def _truncated(
        self, prompt: list[int], media: dict[str, int]
    ) -> tuple[list[int], dict[str, int]]:
        kept = self._call.truncate_prompt_tokens
        if not 0 <= kept < len(prompt):
            return prompt, media
        start = len(prompt) - kept if self._call.truncation_side == "left" else 0
        moved = {digest: at - start for digest, at in media.items() if 0 <= at - start < kept}
        return prompt[start : start + kept], moved

    def _bare_reply(self) -> _Choice:
        text = self._call.response
        is_text = isinstance(text, str) and '"choices"' not in text  # and no cut HTTP body
        return _Choice(text=text if is_text else None, token_ids=self._call.output_token_ids)

    def _reply(
        self, choice: _Choice, prompt: list[int], counted: int | None
    ) -> tuple[list[int] | None, int | None]:
        """The reply's computed tokens and its length. `counted` is the length in the usage."""
        if choice.token_ids:
            return choice.token_ids[:-1], len(choice.token_ids)
        if self._tokenizer is None or (choice.message is None and choice.text is None):
            return None, counted
        tokens = self._generated(choice, prompt, counted)
        if counted is None:
            stop_tokens = 0 if choice.finish_reason == "length" else 1
            counted = len(tokens) + stop_tokens
        hidden = counted - 1 - len(tokens)
        if hidden > max(_HIDDEN_TOKENS, _HIDDEN_SHARE * len(tokens)):
            tokens = self._text("?")[:1] * hidden + tokens  # thinking that the reply does not show
        return tokens[: max(0, counted - 1)], counted

    def _generated(self, choice: _Choice, prompt: list[int], counted: int | None) -> list[int]:
        """The reply's tokens. The chat template shows how thinking and tool calls were written."""
        message = with_reasoning(choice.message or {"content": choice.text})
        content = message.get("content") or ""
        reasoning = message.get("reasoning") or ""
        if not isinstance(content, str) or not isinstance(reasoning, str):
            raise ValueError("its reply is not text")
        if self._call.echo and isinstance(self._call.prompt, str):
            content = content.removeprefix(self._call.prompt)
        plain = self._text(reasoning + content)
        if not self._messages or not (reasoning or message.get("tool_calls")):
            return plain
        try:
            opening, rest = self._as_rendered({**message, "role": "assistant"}, prompt)
        except ValueError:  # the server gave this reply, so its request still counts
            return plain
        # Some templates give a last reply an empty thought, which the model may not have written.
        has_opening = bool(reasoning) or plain[: len(opening)] == opening
        if counted is not None:
            has_opening |= counted - 1 - len(rest) > len(opening) / 2
        rendered = opening + rest if has_opening else rest
        return max(rendered, plain, key=len)  # some templates drop the thinking

    def _as_rendered(self, reply: Json, prompt: list[int]) -> tuple[list[int], list[int]]:
        """What the template adds to the prompt for this reply, up to what closes any reply.

        Returns:
            The tokens that open every reply, if this reply has them, and the remaining tokens.
        """
        closed = {"add_generation_prompt": False, "continue_final_message": False}
        whole = self._chat([*self._messages, reply], **closed)
        if whole[: len(prompt)] != prompt:
            return [], []
        one, other = (self._chat([_ASK, answer], **closed) for answer in _ANSWERS)
        asked = self._chat([_ASK], add_generation_prompt=True, continue_final_message=False)
        opening = one[len(asked) : common_length(one, other)]
        closing = common_length(whole[::-1], one[::-1])
        added = whole[len(prompt) : -max(1, closing)]
        return (opening, added[len(opening) :]) if added[: len(opening)] == opening else ([], added)

    def _chat(self, messages: list[Json], **changes: bool) -> list[int]:
        fields = {key: getattr(self._call, key) for key in _CHAT_FIELDS}
        request = {key: value for key, value in fields.items() if value is not None}
        request["add_special_tokens"] = bool(self._call.add_special_tokens)
        request["messages"] = list(map(with_reasoning, messages))
        return self._tokenize(request | changes)

    def _text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if not text:
            return []
        return self._tokenize({"prompt": text, "add_special_tokens": add_special_tokens})

    def _tokenize(self, request: Json) -> list[int]:
        if self._tokenizer is None:
            raise NeedsTokenizer
        return self._tokenizer.tokenize(request)
