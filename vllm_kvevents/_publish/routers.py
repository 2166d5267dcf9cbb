"""What each router needs of the relay."""

from typing import NamedTuple

from ..schema import BlockStored


class RouterNeeds(NamedTuple):
    """The defaults are those of a relay that is not told its router.

    Attributes:
        numbers_from_0: number batches from 0 and not from the clock, and start from 0 again
            for a router that joins once batch 0 can no longer be replayed.
        accepts_lookahead: it accepts the key `lookahead_token_ids`.
        accepts_publisher_id: it accepts the fourth element of a batch, which snapshots add.
        plain_stores_only: it rejects a whole batch for one store that it cannot index.
    """

    numbers_from_0: bool = False
    accepts_lookahead: bool = True
    accepts_publisher_id: bool = True
    plain_stores_only: bool = False


ANY_ROUTER = RouterNeeds()
ROUTERS = {
    "dynamo": RouterNeeds(accepts_publisher_id=False),
    "llm-d": RouterNeeds(numbers_from_0=True),
    "smg": RouterNeeds(),
    "vllm-router": RouterNeeds(
        accepts_lookahead=False, accepts_publisher_id=False, plain_stores_only=True
    ),
}


def is_plain(store: BlockStored) -> bool:
    """Whether the store has tokens, and its hashes cover nothing else but an adapter's name."""
    plain_keys = (None, (store.lora_name,))
    return bool(store.block_size) and all(keys in plain_keys for keys in store.extra_keys or ())
