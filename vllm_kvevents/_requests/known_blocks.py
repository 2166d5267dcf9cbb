"""Puts each request's chain of blocks and its tokens together, from its hit and its stores."""

from bisect import bisect_left
from itertools import filterfalse

from .._cache.naming import landmark_depths
from ..schema import BlockHash, BlockStored
from .blocks import Chain
from .bounded import Memory, clip
from .request import Media, Request
from .token_text import as_text

# A remembered block takes about 130 bytes. A request, and this many tokens, take as much as one.
REQUEST_WEIGHT = 10
TOKENS_PER_WEIGHT = 32
_BLOCKS_PER_WEIGHT = 4  # of a chain that is remembered without its request
_HASH_VALUES = 1 << 64
_UNKNOWN_TOKEN = "\U0010ffff"


class KnownBlocks:
    """Finds a recent request that had a block, since an engine reports only where a hit ends.

    Args:
        history: for how many blocks to remember the request.
        has_tokens: whether to put the requests' tokens together too.
    """

    def __init__(self, history: int, *, has_tokens: bool) -> None:
        self.memory: Memory[BlockHash, Request] = Memory(history)
        self._holders = self.memory.new_table()
        # A chain outlives its request here, by a few of its hashes. A replay needs true chains.
        self._landmark_memory: Memory[BlockHash, Chain] = Memory(history)
        self._chains = self._landmark_memory.new_table()
        self._has_tokens = has_tokens
        self._stand_ins: dict[BlockHash, Chain] = {}  # by the real hash that each chain ends with
        self._stand_ins_generation = 0

    def follow_to(self, request: Request, last_hash: BlockHash, depth: int | None = None) -> bool:
        """Extend a request's chain to a known block, as a hit does. False if that is unknown."""
        holder = self._holders.get(last_hash)
        if holder is not None and holder.block_size != request.block_size:
            return False
        chain = self._old_chain(request, last_hash, depth) if holder is None else holder.chain
        if chain is None:
            return False
        depth = depth or chain.depth_of(last_hash)
        had_blocks = len(request.chain)
        if depth is None or depth <= had_blocks or chain.at(depth) != last_hash:
            return False
        size = request.block_size
        request.chain = chain.continued(depth, [])
        if request.prefilled_step is None:
            request.known_tokens = depth * size
            request.set_holder(holder)
        if self._has_tokens:
            _copy_tokens(holder, request, had_blocks * size, depth * size)
        # A hit keeps its blocks from being forgotten. They are walked once in a generation.
        is_fresh = last_hash in self._holders.recent or holder is None
        hashes = [last_hash] if is_fresh else request.chain.hashes()
        self._remember(request, hashes, depth - had_blocks, is_new=not had_blocks)
        return True

    def follow_hit(self, request: Request, hit_hash: BlockHash, depth: int) -> None:
        """As `follow_to`, but made-up hashes stand in for blocks that the input never showed."""
        if depth <= len(request.chain) or self.follow_to(request, hit_hash, depth):
            return
        landmarks = [landmark for landmark in _landmarks(request) if landmark[0] < depth]
        for landmark_depth, block_hash in reversed(landmarks):
            if self.follow_to(request, block_hash, landmark_depth):
                break
        self._add_stand_ins(request, [*landmarks, (depth, hit_hash)])
        request.known_tokens = depth * request.block_size

    def add_held(self, store: BlockStored) -> None:
        """Take a store of a snapshot. The store is no request, but a later hit may end in it."""
        chain = Chain(store.block_hashes)
        if (parent := store.parent_block_hash) is not None:
            earlier = self._holders.get(parent)
            before = self._chains.get(parent) if earlier is None else earlier.chain
            depth = None if before is None else before.depth_of(parent)
            if before is None or depth is None:
                return
            chain = before.continued(depth, store.block_hashes)
        name = clip(store.request_id or "")
        holder = Request(request_id=name, number=-1, call=name, chain=chain)
        holder.block_size = store.block_size
        holder.hidden_tokens = len(chain) * store.block_size
        unknown_hashes = list(filterfalse(self._holders.get, store.block_hashes))
        self.memory.add(self._holders, unknown_hashes, holder, REQUEST_WEIGHT)
        self._landmark_memory.add(
            self._chains, store.block_hashes[-1:], chain, len(chain.own) // _BLOCKS_PER_WEIGHT
        )

    def add_finished(self, request: Request) -> None:
        """Remember a finished request's chain for longer than the request itself."""
        if request.engine is not None and request.engine.is_sparse:
            self._add_stand_ins(request, _landmarks(request))  # for the blocks that were not stored
        chain = request.chain
        last_hash = chain.at(len(chain))
        if request.is_rooted and last_hash is not None:
            hashes = [*(request.admission.landmarks if request.admission else ()), last_hash]
            weight = len(chain.own) // _BLOCKS_PER_WEIGHT
            self._landmark_memory.add(self._chains, hashes, chain, weight)

    def add_store(self, request: Request, store: BlockStored) -> int | None:
        """Add the store's blocks that the request lacks.

        Returns:
            How many of the request's blocks come before the store's first block. None if the
            store does not follow on from any of the request's blocks.
        """
        chain = request.chain
        depth = chain.depth_of(store.parent_block_hash)
        if depth is None:
            return None
        # After a preemption, a request stores blocks again that its chain has.
        skipped_blocks = len(chain) - depth
        if skipped_blocks >= len(store.block_hashes):
            return depth
        if store.origin == "REUSED" and self._follow_reported_hit(request, store):
            return depth
        if request.prefilled_step is None:
            skipped_blocks += self._follow_known_blocks(
                request, store.block_hashes[skipped_blocks:]
            )
        if skipped_blocks < len(store.block_hashes):
            self._extend(request, store, skipped_blocks)
        return depth

    def _old_chain(self, request: Request, last_hash: BlockHash, depth: int | None) -> Chain | None:
        """A forgotten request's chain that has this block, found by the request's landmarks."""
        if chain := self._chains.get(last_hash):
            return chain
        landmarks = request.admission.landmarks if request.admission else ()
        chains = filter(None, map(self._chains.get, reversed(landmarks)))
        return next((chain for chain in chains if chain.at(depth or 0) == last_hash), None)

    def _follow_reported_hit(self, request: Request, store: BlockStored) -> bool:
        """A reported hit shares its holder's chain, unless the report shows unknown tokens."""
        holder = self._holders.get(store.block_hashes[-1])
        if len(request.chain) or holder is None or (holder.hidden_tokens and store.token_ids):
            return False
        return self.follow_to(request, store.block_hashes[-1], len(store.block_hashes))

    def _follow_known_blocks(self, request: Request, hashes: list[BlockHash]) -> int:
        """Count those of a prompt's next blocks that an earlier request had as known.

        Returns:
            How many of the blocks the request's chain now shares with that request, as after a
            hit. Sharing is much quicker than listing each block again and converting its tokens.
        """
        had_blocks = len(request.chain)
        if request.known_tokens != had_blocks * request.block_size:
            return 0
        blocks = self._count_known(hashes)
        holder = self._holders.get(hashes[blocks - 1]) if blocks else None
        if holder is None or not holder.could_share_with(request):
            return 0
        request.known_tokens += blocks * request.block_size
        request.set_holder(holder)
        # A store may show the tokens or the hashes that the holder has only stand-ins for.
        is_whole = holder.chain.hashes(had_blocks)[:blocks] == hashes[:blocks]
        if blocks < 2 or holder.hidden_tokens > request.hidden_tokens or not is_whole:
            return 0
        return blocks if self.follow_to(request, hashes[blocks - 1], had_blocks + blocks) else 0

    def _extend(self, request: Request, store: BlockStored, skipped_blocks: int) -> None:
        had_blocks = len(request.chain)
        hashes = store.block_hashes[skipped_blocks:] if skipped_blocks else store.block_hashes
        if self._has_tokens:
            size = request.block_size
            if len(store.token_ids) == len(store.block_hashes) * size:
                _take_tokens(store, skipped_blocks, request)
            else:
                known_blocks = self._count_known(hashes)
                holder = self._holders.get(hashes[known_blocks - 1]) if known_blocks else None
                _copy_tokens(holder, request, had_blocks * size, (had_blocks + len(hashes)) * size)
        request.chain.own += hashes
        if request.is_rooted:
            self._remember(request, hashes, len(hashes), is_new=not had_blocks)
            if self._stand_ins and not self._stand_ins.keys().isdisjoint(hashes):
                self._replace_stand_ins(request.chain.hashes(), hashes)

    def _count_known(self, hashes: list[BlockHash]) -> int:
        """How many of these blocks in a row an earlier request had. Known blocks come first."""
        holder_of = self._holders.get
        if holder_of(hashes[0]) is None:
            return 0
        return bisect_left(hashes, True, key=lambda block_hash: holder_of(block_hash) is None)

    def _remember(
        self, request: Request, hashes: list[BlockHash], new_blocks: int, *, is_new: bool
    ) -> None:
        weight = REQUEST_WEIGHT if is_new else 0
        if self._has_tokens:
            weight += new_blocks * request.block_size // TOKENS_PER_WEIGHT
        self.memory.add(self._holders, hashes, request, weight)

    def _add_stand_ins(self, request: Request, landmarks: list[tuple[int, BlockHash]]) -> None:
        """A stand-in depends only on the next real hash, so prompts that share that hash agree."""
        if self._stand_ins_generation < self._landmark_memory.generation:
            self._stand_ins_generation = self._landmark_memory.generation
            self._stand_ins.clear()
        start = len(request.chain)
        for depth, block_hash in landmarks:
            had_blocks = len(request.chain)
            if depth > had_blocks:
                first = hash((block_hash,)) % (_HASH_VALUES - depth)
                own = [*range(first + had_blocks, first + depth - 1), block_hash]
                stand_in = request.chain.continued(had_blocks, own)
                self._stand_ins[block_hash] = stand_in
                request.chain = Chain([], stand_in, depth)
                self.memory.add(self._holders, [block_hash], request, len(own))
        if self._has_tokens and start < len(request.chain):
            size = request.block_size
            _copy_tokens(None, request, start * size, len(request.chain) * size)
            self._remember(request, [], len(request.chain) - start, is_new=not start)

    def _replace_stand_ins(self, hashes: list[BlockHash], new_hashes: list[BlockHash]) -> None:
        """Blocks from before the input were computed again, so earlier hits on them are known."""
        for block_hash in self._stand_ins.keys() & new_hashes:
            stand_in = self._stand_ins.pop(block_hash)
            depth = len(stand_in)
            if hashes[depth - 1 : depth] == [block_hash]:
                stand_in.own = hashes[stand_in.start : depth]


def _landmarks(request: Request) -> list[tuple[int, BlockHash]]:
    hashes = request.admission.landmarks if request.admission else ()
    return list(zip(landmark_depths(request.prompt_blocks), hashes, strict=False))


def _take_tokens(store: BlockStored, skipped_blocks: int, request: Request) -> None:
    """Give the request the store's tokens, salt and media."""
    size = request.block_size
    token_ids = store.token_ids[skipped_blocks * size :] if skipped_blocks else store.token_ids
    request.later_text.append(as_text(token_ids))
    keys_by_block = (store.extra_keys or [])[skipped_blocks:]
    if keys_by_block.count(None) == len(keys_by_block):
        return
    # An adapter's name is a block's first key. The only other text is the first block's salt.
    first_key = 0 if store.lora_name is None else 1
    media = list(request.media)
    for depth, keys in enumerate(keys_by_block, len(request.chain)):
        for key in (keys or ())[first_key:]:
            if isinstance(key, str) and depth == 0:
                request.salt = key
                continue
            found = _media_of(key, depth * size)
            if media and (media[-1].name, media[-1].start) == (found.name, found.start):
                media.pop()
            media.append(found)
    request.media = tuple(media)


def _media_of(key: object, block_start: int) -> Media:
    """An image's key has its digest, and its offset from the block's start."""
    name, offset = key if isinstance(key, list | tuple) and len(key) == 2 else (key, 0)
    start = max(0, block_start + offset) if isinstance(offset, int) else block_start
    return Media(clip(str(name)), start, block_start)


def _copy_tokens(holder: Request | None, request: Request, start: int, end: int) -> None:
    """Give the request these tokens of a holder of the same blocks, or else unknown tokens."""
    text = "" if holder is None else holder.text
    if holder is not None and len(text) < end:
        text = holder.all_text()
    if holder is None or len(text) < end:
        request.later_text.append(_UNKNOWN_TOKEN * (end - start))
        request.hidden_tokens = end
        return
    request.later_text.append(text[start:end])
    request.hidden_tokens = max(request.hidden_tokens, min(holder.hidden_tokens, end))
    request.salt = holder.salt
    last_block = end - request.block_size
    request.media = tuple(
        media._replace(last_block=min(media.last_block, last_block))
        for media in holder.media
        if media.start < end
    )
