"""Gives stock vLLM's stores the labels that can be guessed, so that the accounting reads them."""

import msgspec

from ..._cache.copies import GPU
from ..._requests.bounded import Notes
from ...schema import BlockHash, BlockStored, Event, KVEventBatch
from ...updates import Batch, StreamId, Update


class StockLabels:
    """Each store on a GPU is taken for computed, though a connector may have loaded it.

    Attributes:
        streams: those that have sent such a store.
        requests: how many it has guessed at. Those that stored nothing are missing.
    """

    def __init__(self) -> None:
        self.streams: set[StreamId] = set()
        self._tips: Notes[tuple[StreamId, BlockHash], tuple[str, int]] = (
            Notes()
        )  # request and batch
        self.requests = 0

    def labelled(self, update: Update) -> Update:
        """The update itself, or a copy in which those stores have an origin and a request."""
        if not isinstance(update, Batch) or not any(map(_is_stock, update.batch.events)):
            return update
        self.streams.add(update.stream)
        events = [
            self._labelled(event, update)
            if isinstance(event, BlockStored) and _is_stock(event)
            else event
            for event in update.batch.events
        ]
        return msgspec.structs.replace(update, batch=KVEventBatch(update.batch.ts, events))

    def _labelled(self, store: BlockStored, update: Batch) -> BlockStored:
        """A reply grows by a block at a time, and a prefill goes on in the very next batch."""
        parent = store.parent_block_hash
        before = None if parent is None else self._tips.pop((update.stream, parent), None)
        if before and (len(store.block_hashes) == 1 or update.seq <= before[1] + 1):
            request_id = before[0]
        else:
            self.requests += 1
            request_id = f"stock-{self.requests}"
        self._tips.put((update.stream, store.block_hashes[-1]), (request_id, update.seq))
        return msgspec.structs.replace(store, origin="NEW", request_id=request_id)


def _is_stock(event: Event) -> bool:
    if not isinstance(event, BlockStored) or event.origin is not None:
        return False
    return (event.medium or GPU) == GPU and bool(event.block_hashes)
