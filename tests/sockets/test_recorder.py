"""`record` and `relay` as services: restarts, signals, secrets and logs that fail."""

import fcntl
import os
import signal
import subprocess

import pytest

from tests.plain import format_1
from tests.plain.gateway import handling, send
from tests.plain.made_up import COMMAND
from tests.plain.scraping import eventually, get
from tests.server.helpers import Process
from tests.sockets.network import Follower, Publisher, loopback
from tests.sockets.router import Router
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._cache.position import Position
from vllm_kvevents._subscribe import subscriber
from vllm_kvevents.recording import Recording, RecordingError
from vllm_kvevents.updates import Batch, Gap, Restarted, StreamId


def recorded(path):
    """The hash of each batch. A recording that is not there yet has none."""
    try:
        batches = [update.batch for update in Recording(path) if isinstance(update, Batch)]
    except RecordingError:
        return []
    return [batch.events[0].block_hashes[0] for batch in batches]


def gateway(engine, wanted=None):
    def handle(request):
        ranks = {0: {"endpoint": engine.live, "replay_endpoint": engine.replay}}
        metrics = b'vllm:cache_config_info{num_gpu_blocks="77",block_size="4"} 1'
        reply = metrics if request.path == "/metrics" else ranks
        send(request, reply if request.headers["Authorization"] == wanted else 401)

    return handling(handle)


@pytest.mark.parametrize(
    "kind",
    [
        "stock by URL",
        "stock by endpoint",
        "snapshots by URL",
        "stock by either",
        "snapshots by either",
    ],
)
def test_a_restarted_recorder_has_each_batch_once(use, tmp_path, kind):
    engine = use(Publisher(f"ipc://{tmp_path}/live", snapshots="snapshots" in kind))
    url = use(gateway(engine))
    folder = tmp_path / "folder"
    sent = []

    def store(count):
        hashes = range(len(sent), len(sent) + count)
        engine.store(hashes)
        sent.extend(hashes)

    def record(spelling, stop):
        by_url = "URL" in kind or ("either" in kind and spelling == "/")
        source = [url + spelling] if by_url else [engine.live, "--replay", engine.replay]
        with Process([*COMMAND, "record", *source, "-o", f"{folder}/", "--tokens"]) as recorder:
            recorder.expect("in step")
            store(3)
            recorder.send_signal(signal.SIGHUP)
            recorder.expect("writing")
            store(3)
            eventually(lambda: recorded(folder), sent)
            recorder.send_signal(stop)
            recorder.wait(30)

    store(5)
    record("", signal.SIGKILL)
    store(5)
    record("/", signal.SIGTERM)
    engine.restart()
    store(30)  # past the number at which the recorder stopped
    record("", signal.SIGTERM)

    recording = Recording(folder)
    mirror = CacheMirror()
    for update in recording:
        mirror.apply(update)
    (stream,) = mirror.streams()
    assert {each for each in sent if each in mirror} == engine.held
    assert (mirror.health(stream), recording.flaws) == (Health.EXACT, [])
    # Nobody saw the first process end, so it may have done more.
    notices = [type(each) for each in recording if isinstance(each, Gap | Restarted)]
    assert notices == [Gap, Restarted]
    assert len(list(folder.glob("*.kvev"))) == 6


def test_a_resumed_subscriber_reports_what_it_missed_and_who_has_gone(use, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_kvevents._subscribe.roster._RESUME_TIMEOUTS", 0)
    engine = use(Publisher(f"ipc://{tmp_path}/live", buffer_steps=3))
    engine.store(range(10))
    here, gone = StreamId(use(gateway(engine))), StreamId("http://127.0.0.1:1")
    positions = dict.fromkeys((here, gone), Position(2, 1.0, None))
    follower = Follower(use(subscriber.RecordersSubscriber(here.source, positions, tokens=False)))
    follower.until_mirrors(range(7, 10), Health.PARTIAL)
    assert {gap.stream: (gap.missed, gap.left) for gap in follower.of(Gap)} == {
        here: (4, False),
        gone: (None, True),
    }


@pytest.mark.parametrize(
    ("login", "header"), [("", "Bearer s3cret"), ("me:s3cret@", "Basic bWU6czNjcmV0")]
)
def test_no_secret_reaches_a_log_a_label_or_a_recording(use, tmp_path, login, header):
    engine = use(Publisher(f"ipc://{tmp_path}/live"))
    engine.store([1])
    urls = (use(gateway(engine, header)), use(gateway(engine, "another")))
    sources = [url.replace("//", f"//{login}") for url in urls]
    options = dict(env={**os.environ, "KVEVENTS_BEARER_TOKEN": "s3cret"})
    with (
        Process([*COMMAND, "export", *sources, "--port", "0"], **options) as exporter,
        Process([*COMMAND, "record", *sources, "-o", tmp_path / "r"], **options) as recorder,
    ):
        url = exporter.expect("serving").split()[-1]
        for words in ("in step", "was refused"):
            for process in (exporter, recorder):
                eventually(lambda p=process, w=words: w in "".join(p.lines), True)
        seen = get(url)
        assert get(url.replace("metrics", "healthz")) == "ok\n"
    records = format_1.read((tmp_path / "r").read_bytes())
    assert {"blocks": 77, "block_size": 4} in [each.get("capacity") for each in records]
    seen += "".join(exporter.lines + recorder.lines) + repr(records)
    assert urls[0] in seen
    assert "s3cret" not in seen
    assert "bWU6" not in seen


@pytest.mark.parametrize("log", ["full disk", "no reader", "never read", "closed"])
def test_a_log_that_cannot_be_written_ends_no_service(use, tmp_path, log):
    reading, writing = os.pipe()
    use(open(writing, "wb"))  # noqa: SIM115
    reader = use(open(reading, "rb"))  # noqa: SIM115
    options = dict(stderr=writing)
    if log == "full disk":
        options = dict(stderr=use(open("/dev/full", "wb")))  # noqa: SIM115
    elif log == "no reader":
        reader.close()
    elif log == "never read":
        os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    else:
        options = dict(preexec_fn=lambda: os.close(2))
    engine = use(Publisher(f"ipc://{tmp_path}/live"))
    engine.store(range(3))
    source, output = [engine.live, "--replay", engine.replay], loopback()
    services = [
        subprocess.Popen([*COMMAND, "record", *source, "-o", tmp_path / "r"], **options),
        subprocess.Popen([*COMMAND, "relay", *source, "--publish", output], **options),
    ]
    try:
        eventually(use(Router(output)).read, {0, 1, 2})
        eventually(lambda: len(recorded(tmp_path / "r")), 3)
    finally:
        for service in services:
            service.terminate()
    assert [service.wait(30) for service in services] == [0, 0]
