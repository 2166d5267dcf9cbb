"""The one type of request, which every input becomes and every analysis reads."""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import msgspec

from ..schema import Admission, BlockHash, BlockStored
from ..updates import StreamId
from .bounded import clip
from .engine import Engine
from .token_text import as_text, stand_in_text
from .traces.rows import Row

_UNKNOWN_TOKEN = "\U0010ffff"


class Chain:
    """The hashes of a request's full blocks. Its first `start` are those of `parent`."""

    __slots__ = ("own", "parent", "start")

    def __init__(self, own: list[BlockHash], parent: "Chain | None" = None, start: int = 0) -> None:
        self.own = own
        self.parent = parent
        self.start = start

    def __len__(self) -> int:
        return self.start + len(self.own)

    def part_with(self, depth: int) -> "Chain":
        """The chain that has block number `depth`, counted from 1, as its own."""
        chain = self
        while depth <= chain.start and chain.parent is not None:
            chain = chain.parent
        return chain

    def at(self, depth: int) -> BlockHash | None:
        """The hash of that block, or None if there is none."""
        chain = self.part_with(depth)
        is_there = 0 < depth <= self.start + len(self.own)
        return chain.own[depth - chain.start - 1] if is_there else None

    def depth_of(self, block_hash: BlockHash | None) -> int | None:
        """How many blocks lead up to this hash, if it is there. None is a prompt's start."""
        if block_hash is None:
            return 0
        if block_hash == (self.own[-1] if self.own else self.at(self.start)):
            return len(self)
        hashes = self.hashes()
        return hashes.index(block_hash) + 1 if block_hash in hashes else None

    def hashes(self) -> list[BlockHash]:
        """All of them. Do not change the list."""
        if self.parent is None:
            return self.own
        parts = [self.own]
        chain = self
        while chain.parent is not None:
            parts.append(chain.parent.own[: chain.start - chain.parent.start])
            chain = chain.parent
        hashes = parts.pop()
        for part in reversed(parts):
            hashes += part
        return hashes


class Media(NamedTuple):
    """An image or an embedding in a prompt. It ends somewhere in the block at `last_block`."""

    name: str
    start: int
    last_block: int


class RequestFacts(msgspec.Struct, kw_only=True, gc=False):
    """One request on one engine, or one row of a trace. None stands for "unknown".

    Attributes:
        request_id: the engine's id for it. In a trace, the row's own or else its `number`.
        number: its place in the input, by first admission.
        call: the id that all requests of one client's call share, on every server.
        server: its engine's stream, as reports name it.
        model: the name under which that serves its model.
        session: the client's `session_id`.
        tag: its `kvevents_tag`.
        adapter: the name of its LoRA adapter.
        prompt_tokens: the length of its prompt at its first admission.
        output_tokens: that of its reply.
        hit_tokens: the prompt tokens that it reused or loaded.
        loaded_tokens: the part of those that a connector supplied.
        measured_hit_tokens: in a trace or a log, the hit that its server reported. `hit_tokens`
            is then that of an unlimited cache.
        decodes: a prefill server computed its prompt, so what it loaded was handed over.
        reads_cache: False if it never hits, as with `prompt_logprobs`.
        readmissions: how often it came back after a preemption.
        arrived_at: when it arrived, in Unix seconds or in a trace's own.
        admitted_at: when it was first given blocks.
        load_seconds: how long it then waited for a load.
        first_token_at: when its first token was sampled.
        ended_at: when it ended.
        finish_reason: vLLM's, such as "stop", "length" or "abort".
        is_guessed: an older plugin sent no records, so some of this is inferred from stores.
    """

    request_id: str
    number: int
    call: str
    server: str | None = None
    model: str | None = None
    session: str | None = None
    tag: str | None = None
    adapter: str | None = None
    prompt_tokens: int = 0
    output_tokens: int | None = None
    hit_tokens: int | None = None
    loaded_tokens: int = 0
    measured_hit_tokens: int | None = None
    decodes: bool = False
    reads_cache: bool = True
    readmissions: int = 0
    arrived_at: float | None = None
    admitted_at: float | None = None
    load_seconds: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    finish_reason: str | None = None
    is_guessed: bool = False


class Request(RequestFacts, kw_only=True, eq=False):
    """Those facts, with the request's blocks and tokens.

    Attributes:
        counts: False if it came before the part of the input that counts.
        engine: the engine that served it.
        admission: its first, if the engine sent it.
        row: its row, if it is of a trace.
        block_size: the tokens in each of its blocks.
        chain: its blocks so far, generated ones included. Where the input never shows a hash,
            another stands in for it.
        prompt_blocks: how many of those its prompt fills.
        may_end_on_a_block: False if its prompt's length is a guess, and a partial block follows.
        may_be_older: it may have been running before its stream was taken up.
        counted_early: its tokens that were counted in another group, before a better one showed.
        is_rooted: False if its chain does not reach back to its prompt's start.
        scope: hashes can be compared only within one scope.
        known: its leading tokens whose blocks an earlier request had. A miss on those is due to
            an eviction or to the routing, not to the prompt.
        holder: while it runs, a recent request that had all of those.
        more_input: the start and the end of each piece of input that it streamed later.
        seen_at: the time of the batch that admitted it.
        admitted_step: the number of the update, through all streams, that admitted it.
        prefilled_step: that of the last one with a part of its prompt, once that is whole.
        last_step: that of the last one that it was in.
        text: its prompt's tokens, from `as_text`. Empty if the input has none.
        later_text: the tokens that follow those. Until it is prefilled, all are here.
        hidden: its tokens up to here include stand-ins, since the input does not show them.
        salt: its cache salt.
        media: its images and embeddings, in order.
        conversation: the number of its conversation's first request, once it is diagnosed.
        app: that of the first request that started much as it does.
        replies: the start and the end of each earlier turn's reply in its prompt.
    """

    counts: bool = True
    engine: Engine | None = None
    admission: Admission | None = None
    row: Row | None = None
    block_size: int = 0
    chain: Chain = msgspec.field(default_factory=lambda: Chain([]))
    prompt_blocks: int = 0
    may_end_on_a_block: bool = True
    may_be_older: bool = False
    counted_early: int = 0
    is_rooted: bool = True
    scope: int = 0
    known: int = 0
    holder: "Request | None" = None
    more_input: tuple[tuple[int, int], ...] = ()
    seen_at: float = 0.0
    admitted_step: int = 0
    prefilled_step: int | None = None
    last_step: int = 0
    text: str = ""
    later_text: list[str] = []
    hidden: int = 0
    salt: str | None = None
    media: list[Media] = []
    conversation: int = -1
    app: int = -1
    replies: tuple[tuple[int, int], ...] = ()

    def __repr__(self) -> str:
        return repr(self.facts())

    def facts(self) -> RequestFacts:
        """A copy that has neither hashes nor tokens."""
        return RequestFacts(**{key: getattr(self, key) for key in RequestFacts.__struct_fields__})

    @property
    def stream(self) -> StreamId:
        """That of its engine, or one with no name."""
        return self.engine.stream if self.engine else StreamId("")

    @property
    def reused_tokens(self) -> int:
        """Its hit in its engine's own cache."""
        return (self.hit_tokens or 0) - self.loaded_tokens

    def could_share_with(self, other: "Request") -> bool:
        """Whether one cache could serve both. Two models can have the same hashes."""
        return (
            self.engine is None or other.engine is None or self.engine.could_serve_for(other.engine)
        )

    def tokens_in(self, blocks: int) -> int:
        """The tokens in its first blocks. A trace's last block may be partial."""
        if self.row is None:
            return blocks * self.block_size
        if self.row.block_token_counts is not None:
            return sum(self.row.block_token_counts[:blocks])
        return min(blocks * self.block_size, self.prompt_tokens)

    def generated_within(self, start: int, end: int) -> int:
        """How many of its tokens from `start` to `end` the engine generated."""
        if end <= self.prompt_tokens:
            return 0
        given = ((0, self.prompt_tokens), *self.more_input)
        inputs = sum(max(0, min(end, last) - max(start, first)) for first, last in given)
        return max(0, end - start - inputs)

    def all_replies(self) -> tuple[tuple[int, int], ...]:
        """`replies`, and then its own as far as it is known."""
        start = self.prompt_tokens
        end = max(start + (self.output_tokens or 0), len(self.chain) * self.block_size)
        return (*self.replies, (start, end))

    def content(self) -> str:
        """The tokens of its prompt and reply. Each image has its own in place of placeholders."""
        text = self.text + "".join(self.later_text)
        if not self.media:
            return text
        parts: list[str] = []
        done = 0
        for name, start, end in self._media_spans(text):
            if done <= start < end:
                parts += text[done:start], stand_in_text(name, end - start)
                done = end
        return "".join([*parts, text[done:]])

    def count_media(self, start: int, end: int) -> int:
        """How many of its tokens from `start` to `end` are of images and embeddings."""
        spans = self._media_spans(self.text)
        return sum(max(0, min(end, last) - max(start, first)) for _, first, last in spans)

    def _media_spans(self, text: str) -> Iterator[tuple[str, int, int]]:
        """Events do not say where an image ends. That is taken to be with its placeholders."""
        starts = [each.start for each in self.media[1:]]
        for (name, start, last_block), limit in zip(self.media, [*starts, len(text)], strict=False):
            sure = max(start, last_block) + 1
            placeholders = text[max(start, sure - self.block_size) : sure]
            rest = text[sure : last_block + self.block_size]
            end = sure + len(rest) - len(rest.lstrip(placeholders))
            yield name, start, min(end, limit, len(text))

    def add_tokens(self, store: BlockStored, first: int) -> None:
        """Take the tokens and keys of a store, from its block `first` on."""
        self.later_text.append(as_text(store.token_ids[first * self.block_size :]))
        blocks = (store.extra_keys or [])[first:]
        if blocks.count(None) == len(blocks):
            return
        # An adapter's name comes first. The only other text is the salt, on the first block.
        for depth, keys in enumerate(blocks, len(self.chain)):
            for key in (keys or ())[store.lora_name is not None :]:
                if isinstance(key, str) and depth == 0:
                    self.salt = key
                else:
                    self._add_media(key, depth * self.block_size)

    def _add_media(self, key: object, block_start: int) -> None:
        """An image's hash comes with its offset from the block's start."""
        name, offset = key if isinstance(key, list | tuple) and len(key) == 2 else (key, 0)
        start = max(0, block_start + offset) if isinstance(offset, int) else block_start
        media = Media(clip(str(name)), start, block_start)
        if self.media and self.media[-1][:2] == media[:2]:
            self.media[-1] = media
        else:
            self.media.append(media)

    def add_tokens_of(self, other: "Request | None", start: int, end: int) -> None:
        """Take these tokens from a request with the same hashes, if one is known and has them."""
        text = "" if other is None else other.text
        if other is not None and len(text) < end:
            text = "".join([text, *other.later_text])
        if other is not None and len(text) >= end:
            self.later_text.append(text[start:end])
            self.hidden = max(self.hidden, min(other.hidden, end))
            self.salt = other.salt
            self.media = [
                each._replace(last_block=min(each.last_block, end - self.block_size))
                for each in other.media
                if each.start < end
            ]
        else:
            self.later_text.append(_UNKNOWN_TOKEN * (end - start))
            self.hidden = end


def common_length(ours: Sequence[BlockHash], theirs: Sequence[BlockHash]) -> int:
    """How many blocks two prompts start with alike."""
    # These iterators keep the loop in C, and it runs for every request.
    differing_positions = compress(count(), map(ne, ours, theirs))
    return next(differing_positions, min(len(ours), len(theirs)))
