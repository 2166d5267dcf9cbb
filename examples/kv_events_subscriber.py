"""Print vLLM's KV cache events with their origin, and running totals of tokens.

python examples/kv_events_subscriber.py tcp://127.0.0.1:5557
"""

import argparse
import contextlib
from collections import Counter

import zmq

from vllm_kvevents.schema import BlockRemoved, BlockStored, DecodeError, decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoints", nargs="+", help="one ZMQ endpoint for each engine")
    socket = zmq.Context().socket(zmq.SUB)
    socket.subscribe(b"")
    for endpoint in parser.parse_args().endpoints:
        socket.connect(endpoint)
    print("listening", flush=True)

    totals: Counter[str] = Counter()
    while True:
        try:
            batch = decode(socket.recv_multipart()[-1])
        except DecodeError as error:
            print(f"skipped a message: {error!r}", flush=True)
            continue
        for event in batch.events:
            if isinstance(event, BlockStored):
                origin = str(event.origin or "UNLABELLED")
                totals[origin] += len(event.block_hashes) * event.block_size
                line = f"{origin} {len(event.block_hashes)} blocks for {event.request_id}"
            elif isinstance(event, BlockRemoved):
                line = f"REMOVED {len(event.block_hashes)} blocks"
            else:
                line = "CLEARED"
            # Clients choose request ids, so keep escape codes away from the terminal.
            print(line.encode("unicode_escape").decode(), "| tokens", dict(totals), flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
