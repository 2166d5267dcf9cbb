"""Print vLLM's KV cache events with their origin, and running totals of tokens.

python examples/kv_events_subscriber.py http://127.0.0.1:8000
"""

import argparse
import contextlib
from collections import Counter, defaultdict

from vllm_kvevents import Subscriber
from vllm_kvevents.schema import BlockRemoved, BlockStored
from vllm_kvevents.updates import Batch, Snapshot


def show(line: str) -> None:
    # Clients choose request ids, so keep escape codes away from the terminal.
    print(line.encode("unicode_escape").decode(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", help="server URLs or ZMQ endpoints")
    args = parser.parse_args()
    # A hybrid model repeats its tokens in each KV cache group, so each group has its own totals.
    totals: defaultdict[int, Counter[str]] = defaultdict(Counter)
    with Subscriber(args.sources, tokens=False) as subscriber:
        show("listening")
        for update in subscriber:
            if not isinstance(update, Batch):
                show("snapshot" if isinstance(update, Snapshot) else repr(update))
                continue
            for event in update.batch.events:
                if isinstance(event, BlockStored):
                    origin = str(event.origin or "UNLABELLED")
                    blocks = len(event.block_hashes)
                    tokens = totals[event.group_idx or 0]
                    tokens[origin] += blocks * event.block_size
                    show(f"{origin} {blocks} blocks for {event.request_id} | tokens {dict(tokens)}")
                elif not isinstance(event, BlockRemoved):
                    show("CLEARED")
                elif event.block_hashes:
                    show(f"REMOVED {len(event.block_hashes)} blocks")
                elif event.ending is not None:  # a removal of no hashes only carries a record
                    show(f"ENDED {event.request_id} after {event.ending.output_tokens} tokens")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
