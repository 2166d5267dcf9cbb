"""One host of `test_partitions`: vLLM's own publisher, discovery, and a cache that turns over.

python -m tests.hosts.engine_host FIRST_HASH

Step n stores hash FIRST_HASH + n, and evicts the one from RESIDENT steps earlier. Steps are
STEP_SECONDS apart from the printed start on, so the true cache is known for any moment.
"""

import http.server
import itertools
import json
import sys
import threading
import time

RESIDENT = 20
STEP_SECONDS = 0.05
RANK = {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}


class Discovery(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({0: RANK}).encode())

    def log_message(self, *args):
        pass


def main(first_hash):
    from vllm.config import KVEventsConfig
    from vllm.distributed import kv_events

    publisher = kv_events.EventPublisherFactory.create(KVEventsConfig(True, **RANK), 0)
    server = http.server.ThreadingHTTPServer(("", 8000), Discovery)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    started = time.monotonic()
    print("started", started, flush=True)
    for step in itertools.count():
        time.sleep(max(0, started + step * STEP_SECONDS - time.monotonic()))
        events = [kv_events.BlockStored([first_hash + step], None, [7], 1, None, "GPU", None)]
        if step >= RESIDENT:
            events.append(kv_events.BlockRemoved([first_hash + step - RESIDENT], "GPU"))
        publisher.publish(kv_events.KVEventBatch(time.time(), events))


if __name__ == "__main__":
    main(int(sys.argv[1]))
