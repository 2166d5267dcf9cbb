"""Requests from the stores of an older plugin, which sent no records.

Version 0.1 gave each prompt's length, and its hit if it reported reuse. Before that, a store had
only its request's id. Neither said when a request ended, so that is taken to be its last store.
"""

from collections.abc import Iterable

from ..schema import BlockStored
from .bounded import clip
from .engine import Engine, Place
from .known_blocks import KnownBlocks
from .request import Chain, Request


def is_of_another_request(request: Request, store: BlockStored) -> bool:
    """Whether the id is in use again: the store neither goes on from its blocks nor over them."""
    if request.admission is not None or store.block_size != request.block_size:
        return False
    if not len(request.chain) or (request.engine is not None and request.engine.is_sparse):
        return False
    depth = request.chain.depth_of(store.parent_block_hash)
    if depth is None:
        return True
    common = min(len(request.chain) - depth, len(store.block_hashes))
    return common > 0 and request.chain.at(depth + common) != store.block_hashes[common - 1]


def correct(engine: Engine, running: Iterable[Request], had_counted: Place | None) -> None:
    """Take back what the engine's latest batch shows to have been guessed wrongly."""
    for request in running:
        # Where hits are reported, a request that starts with a parent was running before.
        had_begun = engine.sends_admissions or (engine.shows_reuse and request.may_be_older)
        request.counts &= request.admission is not None or not had_begun
        if engine.counted != had_counted and request.is_guessed:
            request.counted_early = len(request.chain) * request.block_size
            request.chain = Chain([])
            request.block_size = 0
            request.later_text = []


def add_store(request: Request, store: BlockStored, known: KnownBlocks) -> int | None:
    """As `KnownBlocks.add_store`, and learn from the store what the engine has not said."""
    if not request.block_size:
        _start_chain(request, store, known)
    if store.block_size != request.block_size:
        return None
    had = len(request.chain)
    depth = known.add_store(request, store)
    if len(request.chain) > had:
        _note_growth(request, store, had)
    return depth


def _start_chain(request: Request, store: BlockStored, known: KnownBlocks) -> None:
    """If the request's first store has a parent, it had a hit up to there."""
    request.block_size = store.block_size
    request.session = store.session_id and clip(store.session_id)
    request.adapter = store.lora_name and clip(store.lora_name)
    admission = request.admission
    layout = request.engine and request.engine.layout
    hashed_tokens = request.prompt_tokens - (layout.lookahead if layout else 0)
    request.prompt_blocks = max(0, hashed_tokens) // store.block_size
    parent = store.parent_block_hash
    if parent is not None and admission is None and request.engine is not None:
        # A running request stores a block within as many steps as a block has tokens.
        request.may_be_older = request.engine.batches_since_loss <= store.block_size
        request.counts &= not (request.may_be_older and request.engine.shows_reuse)
    if parent is not None and not known.follow_to(request, parent):
        request.is_rooted = False
        request.chain = Chain([parent])
    elif admission is None or admission.hit_tokens is None:
        request.hit_tokens = len(request.chain) * store.block_size


def _note_growth(request: Request, store: BlockStored, had: int) -> None:
    """The store has been added to a chain of `had` blocks."""
    step = request.last_step
    size = request.block_size
    admission = request.admission
    tokens = len(request.chain) * size
    if admission is not None and admission.hit_tokens is not None:
        if request.admitted_step == step and not had:
            not_reused = admission.hit_tokens - (tokens if store.origin == "REUSED" else 0)
            request.loaded_tokens = not_reused if not_reused >= size else 0
    elif store.origin != "NEW" and request.hit_tokens == had * size:
        request.loaded_tokens += 0 if store.origin == "REUSED" else tokens - had * size
        request.hit_tokens = tokens
    # A store of several blocks is a further chunk of a prefill.
    is_prompt = request.admitted_step == step or len(request.chain) > had + 1
    if admission is None and (is_prompt or request.hit_tokens == tokens):
        request.prompt_blocks = len(request.chain)
        request.prompt_tokens = tokens
        request.prefilled_step = request.prefilled_step and step
        # vLLM computes a cached block again for the sake of a prompt's last token.
        holder = request.holder
        is_again = (
            holder is not None and holder.prompt_tokens == tokens and holder.may_end_on_a_block
        )
        lacks_one = tokens == (request.hit_tokens or 0) + size
        request.may_end_on_a_block = request.known == tokens and (lacks_one or is_again)
