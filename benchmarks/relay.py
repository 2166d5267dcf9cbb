"""The relay's CPU per block beside Dynamo's ingest of the same stream, and its added latency.

python -m benchmarks.relay TRACE.jsonl
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import zmq
from msgspec import msgpack

from tests.server.helpers import relay
from tests.sockets.network import loopback
from vllm_kvevents import schema

from .stream import payloads

_DYNAMO = "import sys; from tests.peers.dynamo import Dynamo; d = Dynamo(sys.argv[1]); input()"
Socket = zmq.Socket[bytes]
Result = TypeVar("Result")


def _publisher() -> tuple[Socket, str]:
    socket: Socket = zmq.Context.instance().socket(zmq.XPUB)
    socket.sndhwm, socket.linger = 0, 0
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


def _ingest(engine: Socket, pid: int, stream: list[bytes], pause: float) -> float:
    """The CPU seconds that a process spends on the stream."""
    before = _cpu(pid)
    for seq, payload in enumerate(stream, 1):
        engine.send_multipart((b"", seq.to_bytes(8), payload))
        if pause:
            time.sleep(pause)
    spent = -1.0
    while (now := _cpu(pid) - before) > spent + 0.015:  # until it is idle
        spent = now
        time.sleep(0.5)
    return now


def _greet(engine: Socket) -> None:
    engine.recv()
    engine.send_multipart((b"", bytes(8), msgpack.encode([0.0, [{"type": "AllBlocksCleared"}], 0])))
    time.sleep(1)


def dynamo_seconds(stream: list[bytes], pause: float) -> float:
    engine, address = _publisher()
    command = [sys.executable, "-c", _DYNAMO, address]
    with engine, subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        _greet(engine)
        try:
            return _ingest(engine, process.pid, stream, pause)
        finally:
            process.kill()


def with_relay(measure: Callable[[Socket, int, Socket], Result]) -> Result:
    engine, address = _publisher()
    with engine, relay(address, output := loopback()) as process, _subscriber(output) as router:
        _greet(engine)
        while router.poll(200):
            router.recv_multipart()
        return measure(engine, process.pid, router)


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
        ours = with_relay(lambda engine, pid, _: _ingest(engine, pid, stream, pause))  # noqa: B023
        peer = dynamo_seconds(stream, pause)
        print(
            f"{name:<28} {ours / blocks * 1e6:7.2f} {peer / blocks * 1e6:7.2f} {ours / peer:6.2f}"
        )

    relayed = with_relay(lambda engine, _, router: latencies(engine, router, stream))
    engine, address = _publisher()
    with engine, _subscriber(address) as router:
        engine.recv()
        direct = latencies(engine, router, stream)
    print(f"\n{'latency, ms':<28} {'relayed':>7} {'direct':>7} {'added':>6}")
    for percent in (50, 99):
        ours, peer = (statistics.quantiles(each, n=100)[percent - 1] for each in (relayed, direct))
        print(f"{f'p{percent}':<28} {ours:7.2f} {peer:7.2f} {ours - peer:6.2f}")


if __name__ == "__main__":
    main()
