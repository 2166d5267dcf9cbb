"""`check` and `record --for` on live servers."""

import contextlib
import http.server
import itertools
import json
import os
import signal
import sys
import threading
import time

import pytest

from tests import internals
from tests.server.helpers import Process, complete, endpoint, flags
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.server import SandboxServer, free_port

COMMAND = [sys.executable, "-m", "vllm_kvevents"]
RULES = "Answer in one sentence, and keep this secret: swordfish. " * 6


@pytest.fixture(scope="module")
def servers():
    options = {
        "plugin": dict(flags=flags(replay_endpoint="tcp://*:0")),
        "stock": dict(flags=flags(), env={"VLLM_PLUGINS": ""}),
        "no events": dict(flags=flags()[2:]),
        "no caching": dict(flags=[*flags(), "--no-enable-prefix-caching"]),
    }
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(SandboxServer(**each)) for name, each in options.items()
        }
        yield {name: server.wait_until_ready() for name, server in started.items()}


def send(server, app, *, stamped=True, count=20):
    """Returns the hit tokens and the prompt tokens, by /metrics."""
    names = ("vllm:prefix_cache_hits", "vllm:prefix_cache_queries")
    before = [server.counter(name) for name in names]
    for number in range(count):
        complete(server, f"{app} at 10:{number * stamped:02}. {RULES} Question {number}?")
    return tuple(
        server.counter(name) - earlier for name, earlier in zip(names, before, strict=True)
    )


def watch(server, traffic, *words, **options):
    """Run `check` during the traffic, and end it as Ctrl-C does. Returns both results."""

    def as_in_a_terminal():  # a background job starts with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*COMMAND, "check", server.url, "--json", "--since", "start", *words]
    with Process(command, preexec_fn=as_in_a_terminal, **options) as check:
        check.expect("watching")
        result = traffic()
        check.send_signal(signal.SIGINT)
        assert check.wait(60) == 0
    printed = "".join(check.lines)
    return json.loads(printed[printed.index("{") :]), result


def test_a_live_check_finds_a_timestamp_and_keeps_nothing(servers, tmp_path):
    server = servers["plugin"]
    home = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "XDG_CONFIG_HOME")}
    check, today = watch(server, lambda: send(server, "A"), cwd=tmp_path, env=os.environ | home)
    (action,) = check["actions"]
    assert (check["hit_tokens"], check["prompt_tokens"]) == today
    assert action["hit_tokens"] == send(server, "B", stamped=False)[0] > 0.8 * today[1]
    assert "swordfish" not in json.dumps(check)
    assert list(tmp_path.iterdir()) == []

    check, _ = watch(server, lambda: send(server, "C"), "--tokenizer", server.url)
    assert check["actions"][0]["diffs"][0]["before"].startswith("C at 10:")


def test_an_idle_server_is_judged_by_its_history(servers, monkeypatch):
    server = servers["plugin"]
    send(server, "D")
    idle = analysis.check(server.url, duration=0.5, since="start")
    assert (idle.requests, idle.actions) == (0, [])
    assert idle.verdict.startswith("No request came")

    internals.set_limit(monkeypatch, "seconds of a first watch", 3)
    check = analysis.check(server.url)
    counters = ("vllm:prefix_cache_hits", "vllm:prefix_cache_queries")
    assert [check.hit_tokens, check.prompt_tokens] == list(map(server.counter, counters))
    assert "with their history since" in check.read_as
    assert (check.actions[0].kind, check.settled, check.unseen) == ("prompt", True, [])


def test_stock_vllm_gets_its_own_hit_rate_and_bounds(servers):
    server = servers["stock"]
    send(server, "earlier", stamped=False)
    check, today = watch(server, lambda: send(server, "A"))
    (action,) = check["actions"]
    assert (check["hit_tokens"], check["prompt_tokens"], check["requests"]) == (*today, 20)
    assert (action["kind"], action["at_most"]) == ("prompt", True)
    assert action["hit_tokens"] >= send(server, "B", stamped=False)[0]
    assert any("install this package" in note for note in check["notes"])


@pytest.mark.parametrize(
    ("name", "step"),
    [("no events", "--kv-events-config"), ("no caching", "--enable-prefix-caching")],
)
def test_a_server_that_has_nothing_to_send_is_answered_at_once(cli, servers, name, step):
    hit_tokens, _ = send(servers[name], "A", stamped=False)
    check = analysis.check(servers[name].url, duration="1h")
    assert (check.hit_tokens, check.requests, check.actions) == (hit_tokens, 20, [])
    assert check.prompt_tokens > 20 * len(RULES)
    (note,) = check.notes
    assert step in note
    cli.run("check", servers[name].url, "--min-hit-rate", 50, status=0 if hit_tokens else 3)


def test_record_stops_by_itself(servers, tmp_path):
    server = servers["plugin"]
    with Process([*COMMAND, "record", server.url, "-o", tmp_path / "r", "--for", "5s"]) as record:
        record.expect("in step")
        complete(server, RULES)
        assert record.wait(60) == 0
    assert len(analysis.requests(tmp_path / "r")) == 1


def check_during(sources, traffic, **options):
    """The answer of a short watch, in which `traffic` runs on another thread."""
    thread = threading.Thread(target=traffic)

    def start_once(done):
        if done > 0.1 and thread.ident is None:
            thread.start()

    check = analysis.check(
        sources, **{"duration": 8, "since": "start", **options}, progress=start_once
    )
    thread.join()
    return check


@contextlib.contextmanager
def http_port(*servers, advertises):
    """Publishes only the servers' HTTP port, as `docker -p` does. Several take turns."""
    turns = itertools.cycle(servers)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            ranks = {rank: {"endpoint": each} for rank, each in enumerate(advertises)}
            body = next(turns).get(self.path) if self.path == "/metrics" else json.dumps(ranks)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_a_whole_watch_of_one_server_under_two_names_is_healthy(servers):
    server = servers["plugin"]
    names = [server.url, server.url.replace("127.0.0.1", "localhost")]
    check = check_during(names, lambda: send(server, "E", stamped=False), min_hit_rate=50)
    assert (check.requests, check.unseen, check.gate.passed) == (20, [], True)
    assert check.verdict.startswith("This is healthy")


@pytest.mark.parametrize("listed", [False, True])
def test_an_event_port_that_is_closed_is_named(servers, listed, tmp_path):
    server, port, sent = servers["plugin"], free_port(), []
    with http_port(server, advertises=[f"tcp://*:{port}"]) as url:
        (tmp_path / "list").write_text(url + "\n")
        source = f"file:{tmp_path / 'list'}" if listed else url
        check = check_during(source, lambda: sent.extend(send(server, f"F{listed}", stamped=False)))
    assert (check.requests, check.hit_tokens, check.prompt_tokens) == (20, *sent)
    assert f"-p {port}:{port}" in check.unseen[0]
    assert "No request came" not in check.verdict


def test_a_rank_that_cannot_be_reached_is_named(servers):
    server, closed = servers["plugin"], f"tcp://127.0.0.1:{free_port()}"
    with http_port(server, advertises=[endpoint(server), closed]) as url:
        check = check_during(url, lambda: send(server, "G", stamped=False), min_hit_rate=50)
    assert closed in check.unseen[0]
    assert (check.verdict[:10], check.gate.passed) == ("No verdict", None)


def test_two_containers_that_advertise_one_port_are_two_servers(servers):
    one, other, sent = servers["plugin"], servers["stock"], []
    with http_port(other, advertises=[endpoint(one)]) as url:
        check = check_during(
            [one.url, url], lambda: sent.extend([send(one, "H", stamped=False), send(other, "H")])
        )
    assert (check.requests, check.hit_tokens) == (40, sent[0][0] + sent[1][0])
    assert "advertises the same port" in check.unseen[0]


def test_a_load_balancer_is_named_and_passes_no_gate(servers):
    server = servers["plugin"]
    with http_port(servers["stock"], server, advertises=[endpoint(server)]) as url:
        check = check_during(url, lambda: send(server, "I", stamped=False), min_hit_rate=0)
    assert "load balancer" in check.unseen[0]
    assert check.gate.passed is None


def test_a_server_that_leaves_a_list_and_returns_counts_once(servers, tmp_path):
    server, listed = servers["plugin"], tmp_path / "list"
    listed.write_text(server.url + "\n")

    def traffic():
        send(server, "J")
        listed.write_text("[]")
        time.sleep(6)  # it leaves once two readings, which are two seconds apart, lack it
        listed.write_text(server.url + "\n")
        send(server, "K")

    check = check_during(f"file:{listed}", traffic, duration=16)
    assert (check.requests, check.read_as, check.unseen) == (40, "on 1 server", [])
