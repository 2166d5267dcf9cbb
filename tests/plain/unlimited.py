"""The records of a made-up engine that never evicts. It is the oracle for what a fix gains."""

import hashlib
import itertools

from vllm_kvevents.schema import Admission, BlockRemoved, Ending
from vllm_kvevents.updates import Synced

from .made_up import A, batch, landmarks_of, stored


def prefix_hashes(tokens, block_size):
    """For each full block, a hash of all tokens up to the block's end."""
    digest = hashlib.sha256()
    hashes = []
    for end in range(block_size, len(tokens) + 1, block_size):
        digest.update(str(tokens[end - block_size : end]).encode())
        hashes.append(int.from_bytes(digest.digest()[:8], "big"))
    return hashes


class UnlimitedCache:
    def __init__(self, block_size=16):
        self._block_size = block_size
        self.updates = [Synced(A)]
        self.requests = 0
        self.computed_tokens = 0
        self._cached = set()
        self._seqs = itertools.count()

    def serve(self, prompt, reply=(7,), *, session=None, ends=True, **labels):
        """Requests are named r0, r1 and so on. Unless it `ends`, its reply's length is unknown.

        `labels`, such as `tag` and `model`, go into the admission.
        """
        size = self._block_size
        name, time = f"r{self.requests}", float(self.requests)
        tokens = [*prompt, *reply[:-1]]
        hashes = prefix_hashes(tokens, size)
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
            landmarks=landmarks_of(hashes[:blocks]),
            hit_hash=hashes[hit - 1] if hit else None,
            **labels,
        )
        first = BlockRemoved([], request_id=name, admission=admission)
        last = BlockRemoved(
            [], request_id=name, ending=Ending(len(prompt), len(reply), time, "stop")
        )
        generated = (stores(block, block + 1) for block in range(blocks, len(hashes)))
        for events in ([first, *stores(hit, blocks)], *generated, [last] * ends):  # as vLLM's steps
            self.updates.append(batch(*events, at=time, seq=next(self._seqs)))
