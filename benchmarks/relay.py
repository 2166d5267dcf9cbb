"""The relay's CPU per block beside Dynamo's ingest of the same stream, and its added latency.

python -m benchmarks.relay TRACE.jsonl
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import zmq
from msgspec import msgpack

from tests.server.helpers import Process, relay
from tests.sockets.network import loopback
from vllm_kvevents import schema
from vllm_kvevents._text import is_about_blocks

from .stream import payloads

_DYNAMO = "import sys; from tests.peers.dynamo import Dynamo; d = Dynamo(sys.argv[1]); input()"
Socket = zmq.Socket[bytes]


def _publisher() -> tuple[Socket, str]:
    socket: Socket = zmq.Context.instance().socket(zmq.XPUB)
    socket.sndhwm, socket.linger, socket.xpub_verbose = 0, 0, 1
    socket.bind(address := loopback())
    return socket, address


def _subscriber(address: str) -> Socket:
    socket: Socket = zmq.Context.instance().socket(zmq.SUB)
    socket.rcvhwm, socket.linger = 0, 0
    socket.subscribe(b"")
    socket.connect(address)
    return socket


def _cpu(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


@contextlib.contextmanager
def relayed() -> Iterator[tuple[Socket, str, int, Socket]]:
    """An engine's socket and address, the relay's process id, and a router's socket."""
    engine, address = _publisher()
    with engine, relay(address, output := loopback()) as process, _subscriber(output) as router:
        engine.recv()
        engine.send_multipart((b"", bytes(8), msgpack.encode([0.0, [["AllBlocksCleared"]], 0])))
        router.recv_multipart()
        while router.poll(1500):
            router.recv_multipart()
        yield engine, address, process.pid, router


def cpu_seconds(stream: list[bytes], pause: float) -> list[float]:
    """What the relay and Dynamo spend on the stream. They get it at the same time."""
    with (
        relayed() as (engine, address, relay_pid, _),
        Process([sys.executable, "-c", _DYNAMO, address], stdin=subprocess.PIPE) as dynamo,
    ):
        engine.recv()
        time.sleep(1)
        pids = relay_pid, dynamo.pid
        before = spent = list(map(_cpu, pids))
        for seq, payload in enumerate(stream, 1):
            engine.send_multipart((b"", seq.to_bytes(8), payload))
            time.sleep(pause)
        while sum(now := list(map(_cpu, pids))) > sum(spent) + 0.015:  # until both are idle
            spent = now
            time.sleep(0.5)
        return [end - start for start, end in zip(before, now, strict=True)]


def latencies(engine: Socket, router: Socket, stream: list[bytes]) -> list[float]:
    """Milliseconds from sending each batch until it arrives. The relay drops a few whole."""
    found = []
    for seq, payload in enumerate(stream, 1):
        started = time.perf_counter()
        engine.send_multipart((b"", seq.to_bytes(8), payload))
        if router.poll(500):
            router.recv_multipart()
            found.append(1000 * (time.perf_counter() - started))
        time.sleep(0.002)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--requests", type=int, default=1000, help="how many of its first rows")
    args = parser.parse_args()
    stream = payloads(args.trace, args.requests, blocks=40_000)
    blocks = sum(len(e.block_hashes) for p in stream for e in schema.decode(p).events)

    print(f"\n{len(stream):,} batches, {blocks:,} blocks stored or removed")
    print(f"{'CPU microseconds a block':<28} {'relay':>7} {'Dynamo':>7} {'ratio':>6}")
    for name, pause in (("at full speed", 0.0), ("a batch every 2 ms", 0.002)):
        ours, peer = cpu_seconds(stream, pause)
        print(
            f"{name:<28} {ours / blocks * 1e6:7.2f} {peer / blocks * 1e6:7.2f} {ours / peer:6.2f}"
        )

    # The relay passes on no batch that has only records.
    stream = [each for each in stream if any(map(is_about_blocks, schema.decode(each).events))]
    with relayed() as (engine, _, _, router):
        through = latencies(engine, router, stream)
    engine, address = _publisher()
    with engine, _subscriber(address) as router:
        engine.recv()
        direct = latencies(engine, router, stream)
    print(f"\n{'latency, ms':<28} {'relayed':>7} {'direct':>7} {'added':>6}")
    for percent in (50, 99):
        ours, peer = (statistics.quantiles(each, n=100)[percent - 1] for each in (through, direct))
        print(f"{f'p{percent}':<28} {ours:7.2f} {peer:7.2f} {ours - peer:6.2f}")


if __name__ == "__main__":
    main()
