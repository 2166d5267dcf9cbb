"""Servers behind a gateway: credentials, refusals and slow replies."""

import base64
import time

import pytest
import zmq

from tests.plain.gateway import answering, handling, send
from vllm_kvevents import Source
from vllm_kvevents._subscribe.discovery import DiscoveryError, discover

RANKS = {"0": {"endpoint": "tcp://*:5557"}}
FOUND = {0: Source("tcp://127.0.0.1:5557")}


def wanting(header):
    return handling(lambda got: send(got, RANKS if got.headers["Authorization"] == header else 401))


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (401, "wants authentication: set KVEVENTS_BEARER_TOKEN"),
        (403, "wants authentication"),
        (404, "needs vLLM 0.32"),
        (429, "limits the rate"),
        (500, "The server failed"),
        (502, "gateway cannot reach"),
        (503, "is unavailable"),
    ],
)
def test_each_status_has_its_own_cause(use, status, cause):
    with pytest.raises(DiscoveryError, match=f"HTTP {status}.*{cause}") as refusal:
        discover(Source(use(answering(lambda: status))), 5)
    assert ("0.32" in str(refusal.value)) == (status == 404)


def test_a_token_comes_from_the_environment(use, monkeypatch):
    server = Source(use(wanting("Bearer s3cret")))
    monkeypatch.setenv("KVEVENTS_BEARER_TOKEN", "s3cret\n")
    assert discover(server, 5) == FOUND
    for wrong, cause in (("s3cret2", "was refused"), ("s3cret\nX: y", "must hold one token")):
        monkeypatch.setenv("KVEVENTS_BEARER_TOKEN", wrong)
        with pytest.raises(DiscoveryError, match=cause) as refusal:
            discover(server, 5)
        assert "s3cret" not in str(refusal.value)


def test_a_tokens_file_is_read_at_each_use(use, tmp_path, monkeypatch):
    url = use(wanting("Bearer new"))
    server = Source(url, bearer_token_file=str(tmp_path / "token"))
    with pytest.raises(DiscoveryError, match="cannot read the bearer token's file"):
        discover(server, 5)
    (tmp_path / "token").write_text("old")
    with pytest.raises(DiscoveryError, match="was refused"):
        discover(server, 5)
    (tmp_path / "token").write_text("\ufeffBearer new\r\n")
    assert discover(server, 5) == FOUND
    monkeypatch.setenv("KVEVENTS_BEARER_TOKEN_FILE", str(tmp_path / "token"))
    assert discover(Source(url), 5) == FOUND


def test_a_password_in_the_url_is_sent(use):
    url = use(wanting("Basic " + base64.b64encode(b"me:a/b").decode()))
    assert discover(Source(url.replace("//", "//me:a%2Fb@")), 5) == FOUND


def test_a_redirect_to_another_server_is_followed_without_the_token(use, monkeypatch):
    monkeypatch.setenv("KVEVENTS_BEARER_TOKEN", "s3cret")
    other = use(wanting(None))
    url = use(handling(lambda request: send(request, 307, Location=other)))
    assert discover(Source(url), 5) == FOUND


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_reply_that_trickles_in_times_out(use, start):
    def trickle(request):
        request.wfile.write(start)
        for _ in range(300):
            request.wfile.write(b" ")
            time.sleep(0.01)

    with pytest.raises(DiscoveryError, match="timed out"):
        discover(Source(use(handling(trickle))), 0.1)


def test_a_zmq_port_typed_as_a_server_is_recognised(use):
    publisher = use(use(zmq.Context()).socket(zmq.PUB))
    port = publisher.bind_to_random_port("tcp://127.0.0.1")
    with pytest.raises(DiscoveryError, match="tcp://HOST:PORT"):
        discover(Source(f"127.0.0.1:{port}"), 0.3)
