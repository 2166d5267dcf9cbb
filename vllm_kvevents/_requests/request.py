"""The one type of request, which every input becomes and every analysis reads."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ..schema import Admission, BlockHash
from ..updates import StreamId
from .blocks import ROOT, Chain, TreePosition
from .engine import Engine
from .token_text import stand_in_text
from .traces.rows import Row

# Shared by all requests that have dropped their content.
_NO_CHAIN = Chain([])
_NO_TEXT: list[str] = []


class Media(NamedTuple):
    """An image or an embedding in a prompt.

    Attributes:
        name: the media's digest.
        start: the position of its first token.
        last_block: the position of the block in which the media ends.
    """

    name: str
    start: int
    last_block: int


class Times(NamedTuple):
    """When a request arrived, was admitted, got its first token and ended."""

    arrived: float
    admitted: float
    first_token: float
    ended: float


class RequestFacts(msgspec.Struct, kw_only=True, gc=False):
    """One request on one engine, or one row of a trace or a log. None stands for "unknown".

    Attributes:
        request_id: the engine's id for the request. In a file, the row's id or else `number`.
        number: the request's place in the input, by first admission or by row.
        call: the id that all requests of one client's call share, on every server.
        server: the stream of the request's engine, as reports name it.
        model: the name under which the engine serves its model.
        session: the client's `session_id`.
        tag: the client's `kvevents_tag`.
        adapter: the name of the LoRA adapter.
        prompt_tokens: the length of the prompt at the first admission.
        output_tokens: the length of the reply.
        hit_tokens: the prompt tokens that were reused or loaded.
        loaded_tokens: the part of `hit_tokens` that a connector supplied.
        measured_hit_tokens: in a trace or a log, the hit that the request's server reported.
            `hit_tokens` is then the hit in an unlimited cache.
        decodes: a prefill server computed the prompt, so the loaded tokens were handed over.
        reads_cache: False if the request never hits, as with `prompt_logprobs`.
        readmissions: how often the request came back after a preemption.
        arrived_at: when the request arrived, in Unix seconds or in a trace's own seconds.
        admitted_at: when the request was first given blocks.
        load_seconds: how long the request then waited for a load.
        first_token_at: when the first token was sampled.
        ended_at: when the request ended.
        finish_reason: vLLM's reason, such as "stop", "length" or "abort".
        is_guessed: an older plugin sent no records, so some of these facts are inferred.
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


class Request(RequestFacts, kw_only=True, eq=False, gc=True, weakref=True):
    """A request's facts, with its blocks, its tokens and its place in a workload.

    Only `_requests` writes to a request. The analysis reads requests, and makes changed copies.

    Where and when it was served:
        counts: False if the request came before the part of the input that counts.
        order: the request's place in the order of admission. A file's rows may be in another.
        conversation: a random number that all requests of one conversation share. None unless the
            run may have to sample.
        weight: how many requests of the input this request stands for. A request outside the
            sample has 0, and has neither blocks nor tokens.
        engine: the engine that served the request.
        admission: the first admission, if the engine sent it.
        row: the request's row, if the input is a trace.
        measured_prompt_tokens: the prompt length that `measured_hit_tokens` was reported with.
        seen_at: the time of the step that admitted the request.
        admitted_step: the number of that step.
        prefilled_step: the number of the step that stored the prompt's last full block.
        last_step: the number of the last step that the request was in.

    Its blocks:
        block_size: the tokens in each block.
        chain: the hashes of the full blocks so far, generated ones included. Where the input
            never shows a hash, a made-up hash stands in.
        prompt_blocks: how many blocks the prompt fills.
        may_end_on_a_block: False if the prompt's length is a guess, and a partial block follows.
        is_rooted: False if the chain does not reach back to the prompt's start.
        scope: hashes can be compared only within one scope.
        known_tokens: the leading tokens whose blocks an earlier request or a cache had. A miss on
            these tokens is due to an eviction or to the routing, and not to the prompt.
        holder: while the prompt is computed, a recent request that had the known tokens.
        had_holder: that holder was a request of the input, and no stand-in for a snapshot's blocks.

    Its tokens:
        text: the prompt's tokens as characters (see `as_text`), as far as full blocks show them.
            Empty if the input has no tokens.
        later_text: the tokens after `text`. Until the prefill is over, all tokens are here.
        hidden_tokens: the tokens before this position include stand-ins for unknown tokens.
        more_input: the start and the end of each piece of input that was streamed later.
        salt: the cache salt.
        media: the images and embeddings, in order.

    Its place in a `Workload`, which a replay reads:
        prompt_end: where the prompt's full blocks end in the workload's tree.
        end: where the blocks end that the reply filled. Without any, this is `prompt_end`.
        sampled_tokens: how many tokens a replay generates.
        hittable_blocks: the most blocks that the request can hit. vLLM always computes a prompt's
            last token.
        unnamed_blocks: further blocks that the request left in the cache, which nothing hits.
        server_index: the index of the server that the request was recorded on.
        first_of_call: if the call has several requests, the index of the first.
        is_routed: False for a made-up request, which stands for blocks that a server held before
            the input began.
        times: the request's times, if a real engine gave them.
        shared_tail: if hits can end inside a block, the position up to which the prompt equals
            the prompt of `tail_of`.
        tail_of: the index of an earlier request, whose prompt ends at `shared_tail`.
    """

    counts: bool = True
    order: int = -1
    conversation: int | None = None
    weight: int = 1
    engine: Engine | None = None
    admission: Admission | None = None
    row: Row | None = None
    measured_prompt_tokens: int | None = None
    seen_at: float = 0.0
    admitted_step: int = 0
    prefilled_step: int | None = None
    last_step: int = 0

    block_size: int = 0
    chain: Chain = msgspec.field(default_factory=lambda: Chain([]))
    prompt_blocks: int = 0
    may_end_on_a_block: bool = True
    is_rooted: bool = True
    scope: int = 0
    known_tokens: int = 0
    holder: "Request | None" = None
    had_holder: bool = False

    text: str = ""
    later_text: list[str] = []
    hidden_tokens: int = 0
    more_input: tuple[tuple[int, int], ...] = ()
    salt: str | None = None
    media: tuple[Media, ...] = ()

    prompt_end: TreePosition = ROOT
    end: TreePosition = ROOT
    sampled_tokens: int = 1
    hittable_blocks: int = 0
    unnamed_blocks: int = 0
    server_index: int = 0
    first_of_call: int | None = None
    is_routed: bool = True
    times: Times | None = None
    shared_tail: int = 0
    tail_of: int = 0

    def __repr__(self) -> str:
        return repr(self.facts())

    def facts(self) -> RequestFacts:
        """A copy that has neither hashes nor tokens."""
        return RequestFacts(**{key: getattr(self, key) for key in RequestFacts.__struct_fields__})

    def set_holder(self, holder: "Request | None") -> None:
        """Name a recent request that had the known tokens."""
        self.holder = holder
        self.had_holder = holder is not None and holder.number >= 0

    def without_tokens(self) -> "Request":
        """A copy that keeps no token alive, and no other request."""
        admission = self.admission and msgspec.structs.replace(
            self.admission, landmarks=(), unit_hashes=()
        )
        return msgspec.structs.replace(
            self, text="", later_text=_NO_TEXT, media=(), holder=None, admission=admission
        )

    def drop_content(self) -> None:
        """Let go of all that a replay does not read. A workload holds millions of requests."""
        self.chain = _NO_CHAIN
        self.engine = self.admission = self.row = None
        self.text = ""
        self.later_text = _NO_TEXT

    @property
    def stream(self) -> StreamId:
        """The stream of the request's engine, or a stream with no name."""
        return self.engine.stream if self.engine else StreamId("")

    @property
    def reused_tokens(self) -> int:
        """The hit in the engine's own cache."""
        return (self.hit_tokens or 0) - self.loaded_tokens

    @property
    def loadable_blocks(self) -> int:
        """The most blocks that vLLM's CPU tier can supply. A load stops only one token short."""
        return self.prompt_tokens // self.block_size if self.reads_cache else 0

    def is_in(self, sample: int) -> bool:
        """Whether a sample of one conversation in `sample` has this request."""
        return self.weight > 0 and (self.conversation or 0) % sample == 0

    def could_share_with(self, other: "Request") -> bool:
        """Whether one cache could serve both requests. Two models can have the same hashes."""
        if self.engine is None or other.engine is None:
            return True
        return self.engine.could_serve_for(other.engine)

    def block_ids(self) -> list[BlockHash]:
        """The chain's hashes, or a row's own ids, which may include one for a partial block."""
        return self.chain.hashes() if self.row is None else self.row.hash_ids  # type: ignore[return-value]

    def tokens_in(self, blocks: int) -> int:
        """The tokens in the first blocks of `block_ids`."""
        if self.row is None:
            return blocks * self.block_size
        if self.row.block_token_counts is not None:
            return sum(self.row.block_token_counts[:blocks])
        return min(blocks * self.block_size, self.prompt_tokens)

    def generated_within(self, start: int, end: int) -> int:
        """How many of the tokens from `start` to `end` the engine generated."""
        if end <= self.prompt_tokens:
            return 0
        inputs = ((0, self.prompt_tokens), *self.more_input)
        given = sum(max(0, min(end, last) - max(start, first)) for first, last in inputs)
        return max(0, end - start - given)

    def reply_range(self) -> tuple[int, int]:
        """The start and the end of the reply, as far as the reply is known so far."""
        start = self.prompt_tokens
        return start, max(start + (self.output_tokens or 0), len(self.chain) * self.block_size)

    def all_text(self) -> str:
        """The tokens of the prompt and of the reply so far."""
        return self.text + "".join(self.later_text)

    def content(self) -> str:
        """`all_text`, in which each image has tokens of its own in place of placeholders."""
        text = self.all_text()
        if not self.media:
            return text
        parts: list[str] = []
        done = 0
        for name, start, end in self._media_ranges(text):
            if done <= start < end:
                parts += text[done:start], stand_in_text(name, end - start)
                done = end
        return "".join([*parts, text[done:]])

    def count_media(self, start: int, end: int) -> int:
        """How many of the tokens from `start` to `end` belong to images and embeddings."""
        ranges = self._media_ranges(self.text)
        return sum(max(0, min(end, last) - max(start, first)) for _, first, last in ranges)

    def _media_ranges(self, text: str) -> Iterator[tuple[str, int, int]]:
        """Events do not say where an image ends, so an image ends where its placeholders do."""
        limits = [*(media.start for media in self.media[1:]), len(text)]
        for (name, start, last_block), limit in zip(self.media, limits, strict=False):
            sure_end = max(start, last_block) + 1
            placeholders = text[max(start, sure_end - self.block_size) : sure_end]
            rest = text[sure_end : last_block + self.block_size]
            end = sure_end + len(rest) - len(rest.lstrip(placeholders))
            yield name, start, min(end, limit, len(text))
