"""The records of a made-up engine that never evicts. It is the oracle for what a fix gains."""

import itertools

from vllm_kvevents import HashScheme, block_hashes
from vllm_kvevents._cache.naming import landmark_depths
from vllm_kvevents.schema import Admission, BlockRemoved, Ending
from vllm_kvevents.updates import Synced

from .made_up import A, batch, stored


class UnlimitedCache:
    def __init__(self, block_size=16):
        self._block_size = block_size
        self.updates = [Synced(A)]
        self.requests = 0
        self.computed_tokens = 0
        self._cached = set()
        self._seqs = itertools.count()

    def serve(self, prompt, reply=(7,), *, session=None, ends=True):
        """Requests are named r0, r1 and so on. Unless it `ends`, its reply's length is unknown."""
        size = self._block_size
        name, time = f"r{self.requests}", float(self.requests)
        tokens = [*prompt, *reply[:-1]]
        hashes = block_hashes(tokens, HashScheme(size))
        hit = sum(each in self._cached for each in hashes[: (len(prompt) - 1) // size])
        blocks = len(prompt) // size
        self._cached.update(hashes)
        self.requests += 1
        self.computed_tokens += len(prompt) - hit * size

        def stores(start, end):
            parent = hashes[start - 1] if start else None
            fields = dict(size=size, request=name, tokens=tokens[start * size : end * size])
            return [stored("NEW", *hashes[start:end], parent=parent, **fields)] * (start < end)

        admission = Admission(
            len(prompt),
            hit * size,
            session_id=session,
            block_size=size,
            blocks=blocks,
            landmarks=tuple(hashes[depth - 1] for depth in landmark_depths(blocks)),
            hit_hash=hashes[hit - 1] if hit else None,
        )
        first = BlockRemoved([], request_id=name, admission=admission)
        last = BlockRemoved(
            [], request_id=name, ending=Ending(len(prompt), len(reply), time, "stop")
        )
        generated = (stores(block, block + 1) for block in range(blocks, len(hashes)))
        for events in ([first, *stores(hit, blocks)], *generated, [last] * ends):  # as vLLM's steps
            self.updates.append(batch(*events, at=time, seq=next(self._seqs)))
