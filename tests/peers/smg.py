"""A stand-in for SMG's gateway, fed by SMG's own servicer."""

from collections import Counter

from smg_grpc_servicer import kv_relay


class Gateway:
    """The other end of the servicer's call."""

    def __init__(self):
        self.copies = Counter()

    async def follow(self, endpoint):
        sources = [kv_relay.RankSource(0, endpoint)]
        async for batch in kv_relay.relay(sources, kv_relay.Engine.VLLM, 0, self):
            for event in batch.events:
                if event.HasField("cleared"):
                    self.copies.clear()
                self.copies += Counter(block.block_hash % 2**64 for block in event.stored.blocks)
                self.copies -= Counter(each % 2**64 for each in event.removed.block_hashes)

    async def send_initial_metadata(self, metadata):
        pass

    def cancelled(self):
        return False
