"""Puts each request's chain of blocks together, from its hit and its stores."""

from itertools import filterfalse, takewhile

from .._cache.naming import landmark_depths
from ..schema import BlockHash, BlockStored
from .bounded import Memory, clip
from .request import Chain, Request

# What else takes as much memory as a remembered block, which is about 130 bytes.
REQUEST_WEIGHT = 10
TOKENS_PER_WEIGHT = 32
_HASH_VALUES = 1 << 64


class KnownBlocks:
    """Finds a recent request that had a block, since a hit is reported only by where it ends.

    Args:
        history: how many blocks to remember.
        has_tokens: whether to put the requests' tokens together too.
    """

    def __init__(self, history: int, *, has_tokens: bool) -> None:
        self.memory: Memory[BlockHash, Request] = Memory(history)
        self._holders = self.memory.new_table()
        self._has_tokens = has_tokens
        self._stand_ins: dict[BlockHash, Chain] = {}  # by the real hash that each ends with
        self._stand_ins_since = 0  # a generation

    def follow_to(self, request: Request, last_hash: BlockHash, depth: int | None = None) -> bool:
        """Take a chain on to a later block, as a hit does. False if that block is unknown."""
        holder = self._holders.get(last_hash)
        if holder is None or holder.block_size != request.block_size:
            return False
        depth = depth or holder.chain.depth_of(last_hash)
        had = len(request.chain)
        if depth is None or depth <= had or holder.chain.at(depth) != last_hash:
            return False
        request.chain = Chain([], holder.chain.part_with(depth), depth)
        if request.prefilled_step is None:
            request.known = depth * request.block_size
            request.holder = holder
        if self._has_tokens:
            request.add_tokens_of(holder, had * request.block_size, depth * request.block_size)
        # A hit keeps its blocks from being forgotten. They are walked once in a generation.
        is_fresh = last_hash in self._holders.recent
        self._remember(request, [last_hash] if is_fresh else request.chain.hashes(), depth - had)
        return True

    def follow_hit(self, request: Request, hit_hash: BlockHash, depth: int) -> None:
        """As `follow_to`, but hashes stand in for the blocks that the input has not shown."""
        if depth <= len(request.chain) or self.follow_to(request, hit_hash, depth):
            return
        landmarks = [each for each in _landmarks(request) if each[0] < depth]
        for known_depth, block_hash in reversed(landmarks):
            if self.follow_to(request, block_hash, known_depth):
                break
        self._stand_in(request, [*landmarks, (depth, hit_hash)])
        request.known = depth * request.block_size

    def add_held(self, store: BlockStored) -> None:
        """Take a store of a snapshot. It is no request, but a later hit may end in it."""
        chain = Chain(store.block_hashes)
        if store.parent_block_hash is not None:
            before = self._holders.get(store.parent_block_hash)
            depth = before.chain.depth_of(store.parent_block_hash) if before else None
            if before is None or depth is None:
                return
            chain = Chain(store.block_hashes, before.chain.part_with(depth), depth)
        name = clip(store.request_id or "")
        holder = Request(request_id=name, number=-1, call=name, chain=chain)
        holder.block_size = store.block_size
        holder.hidden = len(chain) * store.block_size
        unknown = filterfalse(self._holders.get, store.block_hashes)
        self.memory.add(self._holders, list(unknown), holder, REQUEST_WEIGHT)

    def complete(self, request: Request) -> None:
        """Let hashes stand in for the rest of a prompt whose engine stores only some blocks."""
        self._stand_in(request, _landmarks(request))

    def add_store(self, request: Request, store: BlockStored) -> int | None:
        """Add the blocks that the request lacks. Returns how many come before the store's first.

        None if the store does not follow on from any of the request's blocks.
        """
        depth = request.chain.depth_of(store.parent_block_hash)
        if depth is None:
            return None
        had = len(request.chain) - depth  # after a preemption, it goes over its blocks again
        hashes = store.block_hashes
        if had < len(hashes) and not (store.origin == "REUSED" and self._takes_hit(request, store)):
            self._extend(request, hashes[had:], store, had)
        return depth

    def _takes_hit(self, request: Request, store: BlockStored) -> bool:
        """A reported hit need not be kept once more, unless it shows tokens that were unknown."""
        holder = self._holders.get(store.block_hashes[-1])
        if len(request.chain) or holder is None or (holder.hidden and store.token_ids):
            return False
        return self.follow_to(request, store.block_hashes[-1], len(store.block_hashes))

    def _extend(
        self, request: Request, hashes: list[BlockHash], store: BlockStored, had: int
    ) -> None:
        size = request.block_size
        start = len(request.chain) * size
        holders = list(takewhile(bool, map(self._holders.get, hashes)))
        holder = holders[-1] if holders else None
        is_leading = request.known == start and request.prefilled_step is None
        if is_leading and holder and holder.could_share_with(request):
            request.known += len(holders) * size
            request.holder = holder
        if self._has_tokens:
            has_own = len(store.token_ids) == len(store.block_hashes) * size
            # Copying an earlier request's text is much quicker than converting tokens.
            can_copy = holder and len(holders) == len(hashes) > 1 and not holder.hidden
            if has_own and not can_copy:
                request.add_tokens(store, had)
            else:
                request.add_tokens_of(holder, start, start + len(hashes) * size)
        request.chain.own += hashes
        if request.is_rooted:
            self._remember(request, hashes, len(hashes))
            if self._stand_ins and not self._stand_ins.keys().isdisjoint(hashes):
                self._replace_stand_ins(request.chain.hashes(), hashes)

    def _remember(self, request: Request, hashes: list[BlockHash], new_blocks: int) -> None:
        weight = self._has_tokens * new_blocks * request.block_size // TOKENS_PER_WEIGHT
        weight += REQUEST_WEIGHT * (new_blocks == len(request.chain))
        self.memory.add(self._holders, hashes, request, weight)

    def _stand_in(self, request: Request, landmarks: list[tuple[int, BlockHash]]) -> None:
        """A stand-in depends only on the next real hash, so prompts that share that agree."""
        if self._stand_ins_since < self.memory.generation:
            self._stand_ins_since = self.memory.generation
            self._stand_ins.clear()
        start = len(request.chain)
        for depth, block_hash in landmarks:
            chain = request.chain
            if depth > len(chain):
                first = hash((block_hash,)) % (_HASH_VALUES - depth)
                own = [*range(first + len(chain), first + depth - 1), block_hash]
                part = Chain(own, chain.part_with(len(chain)) if len(chain) else None, len(chain))
                self._stand_ins[block_hash] = part
                request.chain = Chain([], part, depth)
                self.memory.add(self._holders, [block_hash], request, len(own))
        if self._has_tokens and start < len(request.chain):
            size = request.block_size
            request.add_tokens_of(None, start * size, len(request.chain) * size)
            self._remember(request, [], len(request.chain) - start)

    def _replace_stand_ins(self, chain: list[BlockHash], new_hashes: list[BlockHash]) -> None:
        """Blocks from before the input were computed again, so earlier hits on them are known."""
        for block_hash in self._stand_ins.keys() & new_hashes:
            part = self._stand_ins.pop(block_hash)
            if chain[len(part) - 1 : len(part)] == [block_hash]:
                part.own = chain[part.start : len(part)]


def _landmarks(request: Request) -> list[tuple[int, BlockHash]]:
    hashes = request.admission.landmarks if request.admission else ()
    return list(zip(landmark_depths(request.prompt_blocks), hashes, strict=False))
