"""What the sandbox says in place of a model."""

import string
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from vllm.tokenizers import cached_tokenizer_from_config

_TEXT = "no model here."
_USUAL_REPEATS = 4
_LONGEST_CHAT_REPLY = 1024  # clients give far larger limits, and expect no reply to reach them
# Under a grammar, the first allowed character is taken. This order ends a JSON value soonest.
# A longer token could reach past the end of a tool call, into a next call.
_CHOICES_IN_TEXT = '"'
_CHOICES_IN_JSON = '}]{",:[' + string.printable
_ONLY_IN_TEXT = "~"


class _Script(NamedTuple):
    """A reply is `opening`, then `repeated` again and again, and `end_token` if it ends."""

    opening: list[int]
    repeated: list[int]
    end_token: int | None


@dataclass
class _Reply:
    """A running request's reply.

    Attributes:
        script: what the request says.
        prefill_tokens: the request samples once this many tokens are computed.
        position: how many tokens the request has sampled.
        end: the position of the script's end token. None if the reply goes on to its limit.
    """

    script: _Script
    prefill_tokens: int
    position: int
    end: int | None

    def next_token(self) -> int:
        opening, repeated, end_token = self.script
        if self.end is not None and self.position >= self.end and end_token is not None:
            return end_token
        if self.position < len(opening):
            return opening[self.position]
        return repeated[(self.position - len(opening)) % len(repeated)]


class Replies:
    """Samples a fixed text again and again, or a short text that a request's grammar allows."""

    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config
        self._tokenizer = cached_tokenizer_from_config(model_config)
        self._replies: dict[str, _Reply] = {}
        end_token = None if self._tokenizer is None else self._tokenizer.eos_token_id
        # Tokenizers split text before a space, so the next turn's prompt has these very tokens.
        self._script = _Script(self._encode(_TEXT), self._encode(f" {_TEXT}"), end_token)
        self._token_of = {one: self._encode(one)[-1:] for one in string.printable}
        if model_config.hf_config.model_type == "gpt_oss":
            self._cue, self._chat_script = _harmony()
        else:
            self._cue, self._chat_script = self._chat_cue(), self._script

    def note_requests(self, step: Any) -> None:
        """Take note of the requests that begin or have ended in this step."""
        for request_id in step.finished_req_ids:
            self._replies.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            self._replies[request.req_id] = self._reply_to(request)

    def sample(self, step: Any, grammars: Any) -> dict[str, list[int]]:
        """The next token of each request of the step, or no token if its prefill goes on."""
        masks = {}
        row = 0
        for request_id in grammars.structured_output_request_ids if grammars else ():
            masks[request_id] = grammars.grammar_bitmask[row]
            row += 1 + len(step.scheduled_spec_decode_tokens.get(request_id, ()))
        running = step.scheduled_cached_reqs
        sampled: dict[str, list[int]] = {}
        for request_id, computed_tokens in chain(
            zip(running.req_ids, running.num_computed_tokens, strict=True),
            ((request.req_id, request.num_computed_tokens) for request in step.scheduled_new_reqs),
        ):
            reply = self._replies[request_id]
            if computed_tokens + step.num_scheduled_tokens[request_id] < reply.prefill_tokens:
                sampled[request_id] = []
                continue
            mask = masks.get(request_id)
            sampled[request_id] = [reply.next_token() if mask is None else self._pick(mask, reply)]
            reply.position += 1
        return sampled

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer is None:
            return list(text.encode())
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _chat_cue(self) -> list[int]:
        """The tokens with which the chat template asks for a reply. Empty without a template."""
        if not getattr(self._tokenizer, "chat_template", None):
            return []
        without_cue, with_cue = (
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": _TEXT}], add_generation_prompt=asks, tokenize=False
            )
            for asks in (False, True)
        )
        return self._encode(with_cue)[len(self._encode(without_cue)) :]

    def _reply_to(self, request: Any) -> _Reply:
        prompt = request.prompt_token_ids or request.prefill_token_ids
        is_chat = bool(self._cue) and list(prompt[-len(self._cue) :]) == self._cue
        script = self._chat_script if is_chat else self._script
        params = request.sampling_params
        usual_tokens = len(script.opening) + (_USUAL_REPEATS - 1) * len(script.repeated)
        end = None
        # vLLM gives a request with no `max_tokens` all the room that the context has.
        if len(prompt) + params.max_tokens >= self._model_config.max_model_len:
            end = usual_tokens
        elif is_chat and params.max_tokens > usual_tokens:
            end = min(params.max_tokens, _LONGEST_CHAT_REPLY) - 1  # agents fail on a cut-off reply
        end = None if end is None or params.ignore_eos else max(end, params.min_tokens)
        prefill_tokens = len(request.prefill_token_ids)  # after a preemption, with the reply so far
        return _Reply(script, prefill_tokens, prefill_tokens - len(prompt), end)

    def _pick(self, mask: Any, reply: _Reply) -> int:
        """A token whose bit is set in a grammar's mask."""
        is_allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        is_in_text = is_allowed[self._token_of[_ONLY_IN_TEXT]].any()
        end_token = reply.script.end_token
        if end_token is not None and is_allowed[end_token]:
            return reply.next_token() if is_in_text else end_token  # text may follow a tool call
        characters = _CHOICES_IN_TEXT if is_in_text else _CHOICES_IN_JSON
        choices = (token for character in characters for token in self._token_of[character])
        last_resort = int(np.flatnonzero(is_allowed)[-1])  # the first may be endless white space
        return next((token for token in choices if is_allowed[token]), last_resort)


def _harmony() -> tuple[list[int], _Script]:
    """The tokens that end a chat's prompt for gpt-oss, and a reply in that model's format."""
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    def encode(text: str) -> list[int]:
        return list(get_encoding().encode(text, allowed_special="all"))

    opening = encode(f"<|channel|>final<|message|>{_TEXT}")
    (end_token,) = encode("<|return|>")
    return encode("<|start|>assistant"), _Script(opening, encode(f" {_TEXT}"), end_token)
