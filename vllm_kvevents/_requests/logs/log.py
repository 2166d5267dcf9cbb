"""The requests of one or more logs, each with its tokens.

`wrappers.py` takes each call out of its wrapping, `apis.py` turns the call into a chat, and
`calls.py` renders the chat's tokens.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..._errors import UserError
from ...schema import BlockHash
from ..blocks import Chain
from ..bounded import clip
from ..request import Media, Request
from ..token_text import as_text
from ..traces.fields import Fields
from ..traces.trace import MAX_REQUESTS
from ..traces.unreadable import LeftOut, Unreadable
from .apis import ChatConverter, is_responses_call, previous_id, reply_id
from .calls import Call, Renderer
from .chat import Json
from .tokenizers import NeedsTokenizer, open_tokenizer
from .wrappers import read_calls

DEFAULT_BLOCK_SIZE = 64  # vLLM's, since 0.36
MAX_TOKENS = 1_000_000_000
_PROMPT_FIELDS = ("messages", "prompt", "prompt_token_ids")
# Unix time in nanoseconds, microseconds, milliseconds and seconds. A smaller number is a count
# of milliseconds, as in Mooncake's traces.
_SECONDS_PER_TICK = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e9, 1.0))


def is_of_a_log(fields: Fields) -> bool:
    """Whether the row has a prompt, or is the Batch API's reply to one."""
    has_prompt = any(map(fields.values.get, _PROMPT_FIELDS)) or is_responses_call(fields)
    return has_prompt or _is_batch_reply(fields)


def _is_batch_reply(fields: Fields) -> bool:
    values = fields.values
    has_reply = "choices" in values or "error" in values or "status_code" in values
    has_request = not values.keys().isdisjoint(("url", "messages", "prompt", "input"))
    has_request |= not fields.names.get("prompt_token_ids", "response").startswith("response")
    return has_reply and not has_request and isinstance(values.get("custom_id"), str | int)


class TextWithoutTokenizerError(UserError):
    """A log has a prompt as text, and no tokenizer was given."""


class _LogRow(NamedTuple):
    """A call, with its file and its position among all rows."""

    path: Path
    position: int
    fields: Fields


class Log:
    """Renders all of the files' requests at once, and keeps their tokens.

    Args:
        paths: the files. The Batch API's replies may be in files of their own.
        tokenizer: a model's name or folder, or a server's URL. Token ids need none.
        block_size: the engine's block size. With None, the server's or else vLLM's default.
        progress: called now and then with the fraction that has been read.

    Attributes:
        requests: in the order of their arrival. They have no chains, which are larger than text.
        models: the models that the requests name.
        flaws: the rows that were left out, and other reasons why the figures may be wrong.
        rows: all rows that were met, the unreadable included. A Batch API reply is no row.
        unread_rows: the rows that were left out.
        rows_with_usage: the rows that were read and that give their prompt's length.
        rows_of_other_length: the rows with usage that render to another length. A row with
            media is not among them, since the media's tokens are not rendered.
    """

    has_tokens = True

    def __init__(
        self,
        paths: Sequence[Path],
        tokenizer: str | None,
        block_size: int | None,
        progress: Callable[[float], None] = lambda done: None,
    ) -> None:
        self.name = ", ".join(map(str, paths))
        self.flaws: list[str] = []
        self.rows = 0
        self.unread_rows = 0
        self.rows_with_usage = 0
        self.rows_of_other_length = 0
        self._tokenizer = open_tokenizer(tokenizer) if tokenizer else None
        self._block_size, self._size_origin = self._choose_size(block_size)
        self.requests: list[Request] = []
        self._left_out = LeftOut()
        self._counts: Counter[str] = Counter()
        self._read(paths, progress)
        _name_the_one_model(self.requests)
        self.models = {request.model for request in self.requests}
        _sort_by_arrival(self.requests)
        self._counts["unknown replies"] = _take_replies_from_next_turns(self.requests)

    def __iter__(self) -> Iterator[Request]:
        scopes: dict[str | None, int] = {}
        for request in self.requests:
            scope = scopes.setdefault(request.model, len(scopes))
            yield replace(request, chain=Chain(_block_ids(request)), scope=scope)

    def in_order(self) -> Iterator[Request]:
        """All requests, in the order of their arrival."""
        return iter(self)

    def describe(self) -> list[str]:
        """How the files were understood and what they leave out, in words."""
        lines = [f"a log in blocks of {self._block_size} tokens, {self._size_origin}"]
        if self.is_of_a_hybrid:
            lines.append(
                "the tokenizer's model has windows or Mamba layers, so it hits at most this much, "
                "and often far less. For its own figure, give --model"
            )
        models = len(self.models)
        if models > 1 and self._tokenizer is not None:
            lines.append(f"its {models:,} models share no block, and all get the one tokenizer")
        return lines + self.omissions()

    @cached_property
    def is_of_a_hybrid(self) -> bool:
        """Whether the tokenizer's model is known to have layers without full attention."""
        return self._tokenizer is not None and self._tokenizer.is_of_a_hybrid()

    def omissions(self) -> list[str]:
        """The tokens that the log does not show, in words."""
        counts = self._counts
        lines = []
        if counts["media"]:
            lines.append(
                f"the tokens of images, sound and video are left out of {_of_all(counts, 'media')}"
                ", but a hit ends where they differ"
            )
        if counts["unknown replies"]:
            lines.append(
                f"hits on a reply are left out for {_of_all(counts, 'unknown replies')}, with a "
                "next turn but no reply in the log"
            )
        return lines

    def _choose_size(self, given: int | None) -> tuple[int, str]:
        if given:
            return given, "as --block-size says"
        if served := self._tokenizer and self._tokenizer.block_size():
            return served, "as the server says"
        return DEFAULT_BLOCK_SIZE, "vLLM's default (--block-size says otherwise)"

    def _read(self, paths: Sequence[Path], progress: Callable[[float], None]) -> None:
        # Two batches may use the same ids.
        replies: defaultdict[str, deque[Json]] = defaultdict(deque)
        continued = set()
        for path in paths:
            for fields in read_calls(path):
                if isinstance(fields, Unreadable):
                    continue
                if _is_batch_reply(fields):
                    replies[str(fields.values["custom_id"])].append(fields.values)
                elif previous := previous_id(fields):
                    continued.add(previous)
        converter = ChatConverter(self._tokenizer, continued)
        for row in _after_their_replies(self._rows(paths, replies, progress), converter):
            self._take_row(row, converter)
        self._conclude()

    def _rows(
        self,
        paths: Sequence[Path],
        replies: dict[str, deque[Json]],
        progress: Callable[[float], None],
    ) -> Iterator[_LogRow]:
        """Yield each call, with its reply if that is among the Batch API's `replies`."""
        for number, path in enumerate(paths):

            def note_progress(done: float, files_done: int = number) -> None:
                progress((files_done + done) / len(paths))

            for fields in read_calls(path, note_progress):
                if isinstance(fields, Unreadable):
                    self._left_out.add(path, fields)
                    self.rows += fields.place is not None
                    continue
                if _is_batch_reply(fields):
                    continue
                if waiting := replies.get(str(fields.values.get("custom_id"))):
                    given = {
                        key: value for key, value in fields.values.items() if value is not None
                    }
                    fields.values = waiting.popleft() | given
                yield _LogRow(path, self.rows, fields)
                self.rows += 1

    def _take_row(self, row: _LogRow, converter: ChatConverter) -> None:
        try:
            converter.convert(row.fields)
            self._add(row.fields.as_struct(Call), row.position)
        except NeedsTokenizer:
            raise TextWithoutTokenizerError(
                f"{row.path} holds prompts as text. Give --tokenizer a model's name or folder, or "
                "the URL of its server"
            ) from None
        except ValueError as error:
            self._left_out.add(row.path, Unreadable(row.fields.place, str(error)))
        if self._counts["tokens"] > MAX_TOKENS or len(self.requests) > MAX_REQUESTS:
            raise UserError(
                f"{self.name} has over {MAX_TOKENS:,} tokens or {MAX_REQUESTS:,} requests. "
                "Give a part of it"
            )

    def _add(self, call: Call, position: int) -> None:
        samples = list(Renderer(call, self._tokenizer).samples())
        names = (call.request_id, call.id, position)
        name = clip(str(next(name for name in names if isinstance(name, str | int) and name != "")))
        for sample in samples:
            request = Request(
                request_id=(f"{sample.number}_" if call.n > 1 else "") + name + sample.suffix,
                number=len(self.requests),
                call=name,
                prompt_tokens=len(sample.prompt),
                output_tokens=sample.output_tokens,
                finish_reason=sample.finish_reason,
                reads_cache=call.reads_cache,
                block_size=self._block_size,
                prompt_blocks=len(sample.prompt) // self._block_size,
                text=self.requests[-1].text if sample.number else as_text(sample.prompt),
                later_text=[] if sample.reply is None else [as_text(sample.reply)],
                salt=call.cache_salt or None,
                media=_media_of(sample.media, self._block_size),
                measured_prompt_tokens=call.reported_tokens,
            )
            call.describe(request, _arrival(call))
            if len(samples) > 1:  # the usage is of the whole call
                request.measured_hit_tokens = None
            self.requests.append(request)
            self._counts["tokens"] += len(sample.prompt) + len(sample.reply or ())
            self._counts["requests"] += 1
            self._counts["media"] += bool(sample.media)
        if call.input_length is not None:
            self.rows_with_usage += 1
            # The usage counts each prompt once, however many samples the prompt has.
            rendered_tokens = sum(len(sample.prompt) for sample in samples if sample.number == 0)
            if rendered_tokens != call.input_length and not samples[0].media:
                self.rows_of_other_length += 1

    def _conclude(self) -> None:
        self.unread_rows = self._left_out.rows
        self.flaws = self._left_out.flaws(self.rows)
        if not self.requests:
            cause = self.flaws[0] if self.flaws else "Give the Batch API's input file too"
            raise UserError(f"{self.name} holds no request that can be read. {cause}")
        if self.rows_of_other_length:
            self.flaws.append(
                f"the log gives other prompt lengths for {self.rows_of_other_length:,} of "
                f"{self.rows_with_usage:,} rows. Either the log lacks part of those prompts, or "
                "its server renders them otherwise. Give --tokenizer that server's URL"
            )


def _after_their_replies(rows: Iterator[_LogRow], converter: ChatConverter) -> Iterator[_LogRow]:
    """Yield the rows, but hold a row back until the reply that it continues has been converted."""
    held: defaultdict[str | None, list[_LogRow]] = defaultdict(list)
    for row in rows:
        if not converter.can_convert(row.fields):
            held[previous_id(row.fields)].append(row)
            continue
        ready = deque([row])
        while ready:
            yield ready[0]
            ready += held.pop(reply_id(ready.popleft().fields), ())
    for orphans in held.values():
        yield from orphans


def _of_all(counts: Counter[str], kind: str) -> str:
    return f"{counts[kind]:,} of {counts['requests']:,} requests"


def _arrival(call: Call) -> float | None:
    time = call.timestamp
    if time is None:
        return None
    by_size = next((tick for least, tick in _SECONDS_PER_TICK if time >= least), 1e-3)
    return time * (call.seconds_per_tick or by_size)


def _name_the_one_model(requests: list[Request]) -> None:
    """If the log names only one model, give that model to the requests that name none."""
    models = {request.model for request in requests} - {None}
    if len(models) == 1:
        (model,) = models
        for request in requests:
            request.model = model


def _sort_by_arrival(requests: list[Request]) -> None:
    """Sort the requests by time. A request with no time gets the time of the row before."""
    time = next((row.arrived_at for row in requests if row.arrived_at is not None), None)
    for request in requests:
        time = time if request.arrived_at is None else request.arrived_at
        request.arrived_at = time
    requests.sort(key=lambda request: request.arrived_at or 0.0)


def _take_replies_from_next_turns(requests: list[Request]) -> int:
    """Where the log has only a reply's length, copy the reply from the next turn's prompt.

    Returns:
        How many requests have a next turn, and a reply of which nothing is known.
    """

    def conversation(place: int) -> tuple[str, ...]:
        return requests[place].model or "", requests[place].session or ""

    unknown = set()
    starts: list[int] = []  # the prompts that are prefixes of the current prompt, longest last
    # In this order, a prompt is followed by all prompts of which it is a prefix.
    for place in sorted(range(len(requests)), key=lambda at: (conversation(at), requests[at].text)):
        text = requests[place].text
        while starts and not (
            conversation(starts[-1]) == conversation(place)
            and len(text) > requests[starts[-1]].prompt_tokens
            and text.startswith(requests[starts[-1]].text)
        ):
            starts.pop()
        last = requests[starts[-1]] if starts and starts[-1] < place else None
        starts.append(place)
        if last is None or last.later_text:
            continue
        if last.output_tokens is None:
            unknown.add(last.number)
        elif last.prompt_tokens + last.output_tokens <= len(text):
            last.later_text = [text[last.prompt_tokens :][: max(0, last.output_tokens - 1)]]
    return len(unknown)


def _media_of(positions: dict[str, int], block_size: int) -> tuple[Media, ...]:
    """A log does not show an image's tokens, so each image takes one token."""
    by_position = sorted(positions.items(), key=lambda item: item[1])
    return tuple(Media(name, start, start - start % block_size) for name, start in by_position)


def _block_ids(request: Request) -> list[BlockHash]:
    """An id for each full block, made from the block's tokens and media, and from the salt."""
    text = request.all_text()
    size = request.block_size
    ids = [hash(text[end - size : end]) for end in range(size, len(text) + 1, size)]
    for key, token in ((request.salt, 0), *((media.name, media.start) for media in request.media)):
        if key is not None and token // size < len(ids):
            ids[token // size] = hash((ids[token // size], key, token))
    return list(map(abs, ids))
