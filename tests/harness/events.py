"""How the oracles read an event. This follows docs/events.md, with none of the product's logic."""

from vllm_kvevents.schema import BlockRemoved


def label(store):
    """The store's origin and promotion, such as "PROMOTED/LOADED"."""
    return "/".join(filter(None, (store.origin or "UNLABELLED", store.promotion)))


def is_about_blocks(event):
    """False for a record, which is a removal of no blocks that tells of a request or the engine."""
    if not isinstance(event, BlockRemoved) or event.block_hashes:
        return True
    return (event.request_id, event.cached, event.engine) == (None, None, None)
