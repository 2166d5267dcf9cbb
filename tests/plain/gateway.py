"""HTTP servers on loopback that answer discovery as a test tells them to."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def handling(handle, host="127.0.0.1"):
    """A server that gives each GET or POST to `handle(request)`. Yields its URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                handle(self)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{host}:{server.server_port}"
        server.shutdown()


def send(request, reply, **headers):
    """Answer with a status, bytes or JSON."""
    request.send_response(reply if isinstance(reply, int) else 200)
    for name, value in headers.items():
        request.send_header(name, value)
    request.end_headers()
    request.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())


def answering(reply):
    """A server whose /kv_event_sources gives `reply()`."""
    return handling(
        lambda request: send(request, reply() if request.path == "/kv_event_sources" else 404)
    )
