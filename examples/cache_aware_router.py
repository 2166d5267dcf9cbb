"""Send each completion to the server that has most of its prompt, within a bound on load.

python examples/cache_aware_router.py http://127.0.0.1:8000 http://127.0.0.1:8001 --port 9000

This shows how `CacheMirror.match` is used. For a production fleet, use llm-d or Dynamo.
"""

import argparse
import contextlib
import json
import math
import threading
import urllib.error
import urllib.request
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from vllm_kvevents import CacheMirror, Subscriber

# Without a bound, a shared system prompt draws every request to the server that saw it first.
MAX_SHARE = 1.25  # of the mean number of recent requests
RECENT_REQUESTS = 100
MAX_BODY_BYTES = 64 << 20


class Router:
    """Keeps a mirror of the servers' caches, and a count of where requests went."""

    def __init__(self, servers: list[str]) -> None:
        self.servers = servers
        self._mirror = CacheMirror()
        self._recent: deque[str] = deque(maxlen=RECENT_REQUESTS)
        self._lock = threading.Lock()
        subscriber = Subscriber(servers, tokens=False)
        threading.Thread(target=self._follow, args=(subscriber,), daemon=True).start()

    def _follow(self, subscriber: Subscriber) -> None:
        for update in subscriber:
            with self._lock:
                self._mirror.apply(update)

    def choose(self, token_ids: list[int], cache_salt: str | None) -> str:
        """The server with the longest hit among those under the bound, or the least loaded."""
        with self._lock:
            hits: Counter[str] = Counter()
            for stream, match in self._mirror.match(token_ids, cache_salt=cache_salt).items():
                certain = sum(match.by_medium.values())  # even if `match.tokens` is unknown
                hits[stream.source] = max(hits[stream.source], certain)
            load = Counter(self._recent)
            bound = math.ceil(MAX_SHARE * (len(self._recent) + 1) / len(self.servers))
            open_servers = [server for server in self.servers if load[server] < bound]
            chosen = max(open_servers, key=lambda server: (hits[server], -load[server]))
            self._recent.append(chosen)
            return chosen


def post(url: str, body: bytes) -> Any:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=600)


def tokenize(server: str, request: dict[str, Any]) -> list[int]:
    """The prompt as the engines will see it, with the chat template applied."""
    if isinstance(request.get("prompt"), list):
        return list(request["prompt"])
    with post(f"{server}/tokenize", json.dumps(request).encode()) as reply:
        return list(json.load(reply)["tokens"])


class Proxy(BaseHTTPRequestHandler):
    router: Router

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not self.path.startswith("/v1/") or not 0 <= length <= MAX_BODY_BYTES:
                raise ValueError("expected a request to /v1/ of at most 64 MiB")
            body = self.rfile.read(length)
            request = dict(json.loads(body))
            token_ids = tokenize(self.router.servers[0], request)
            server = self.router.choose(token_ids, request.get("cache_salt"))
            reply = post(server + self.path, body)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        except (OSError, TypeError, ValueError) as error:
            self.send_error(502 if isinstance(error, OSError) else 400, explain=str(error))
            return
        with reply:
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            while part := reply.read1():  # a streamed answer stays streamed
                self.wfile.write(part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", help="the URLs of vLLM servers with events on")
    parser.add_argument("--port", type=int, default=9000)
    args = parser.parse_args()
    Proxy.router = Router([server.rstrip("/") for server in args.servers])
    with ThreadingHTTPServer(("127.0.0.1", args.port), Proxy) as proxy:
        print(f"routing on http://127.0.0.1:{args.port}", flush=True)
        proxy.serve_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
