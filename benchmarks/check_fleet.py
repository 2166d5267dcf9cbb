"""Whether one core keeps up with a live fleet of busy servers, and how right its sample is.

python -m benchmarks.check_fleet [--servers 64] [--minutes 6]

No machine here runs 64 of vLLM's schedulers in real time. So the servers are the tests' stand-ins,
which keep a plain LRU list and publish the plugin's records over ZMQ.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import msgspec
import zmq

from tests.plain.lru_fleet import BUSY_SERVER, Fleet, Traffic, chats
from vllm_kvevents.updates import Batch

POOL_BLOCKS = 100_000
WARM_SECONDS = 120
_FIGURES = ("saved_tokens", "error_tokens")


def traffic_of(servers: int, *, has_clock: bool = True) -> Traffic:
    rate = servers * BUSY_SERVER.requests_per_second
    return BUSY_SERVER._replace(requests_per_second=rate, has_clock=lambda time: has_clock)


def publish(pipe: Connection, servers: int, seconds: float) -> None:
    """Warm the servers up at full speed, and then publish in real time."""
    fleet = Fleet(servers, POOL_BLOCKS)
    calls = chats(traffic_of(servers), WARM_SECONDS + seconds + 10)
    fleet.hit_rate(calls=itertools.takewhile(lambda call: call.time < WARM_SECONDS, calls))
    sockets = {server.stream: zmq.Context.instance().socket(zmq.PUB) for server in fleet.servers}
    for socket in sockets.values():
        socket.sndhwm = 100_000  # as in vLLM
        socket.bind("tcp://127.0.0.1:0")
    pipe.send([socket.last_endpoint.decode() for socket in sockets.values()])
    epoch = time.time() - WARM_SECONDS
    most_lag = 0.0
    for update in fleet.updates(calls, epoch=epoch):
        if isinstance(update, Batch):
            time.sleep(max(0, update.batch.ts - time.time()))
            most_lag = max(most_lag, time.time() - update.batch.ts)
            payload = msgspec.msgpack.encode(update.batch)
            sockets[update.stream].send_multipart([b"", update.seq.to_bytes(8), payload])
    pipe.send((most_lag, fleet.hit_rate(WARM_SECONDS)))


def true_hit_rate(servers: int, seconds: float, change: str) -> float:
    blocks = POOL_BLOCKS * (2 if change == "Twice the memory" else 1)
    fleet = Fleet(servers, blocks, by_session=change == "Route")
    traffic = traffic_of(servers, has_clock=change != "Fix")
    return fleet.hit_rate(WARM_SECONDS, chats(traffic, WARM_SECONDS + seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=6)
    args = parser.parse_args()
    seconds = 60 * args.minutes
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=publish, args=(theirs, args.servers, seconds)).start()
    command = [sys.executable, "-m", "vllm_kvevents", "check", *pipe.recv(), "--json"]
    one_core = {max(os.sched_getaffinity(0))}
    started = time.monotonic()
    output = subprocess.check_output(
        [*command, "--for", f"{seconds}s"],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, one_core),
    )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    share = (usage.ru_utime + usage.ru_stime) / (time.monotonic() - started)
    check = json.loads(output)
    lag, today = pipe.recv()
    print(f"{check['requests']:,} requests, one conversation in {check['sample']}")
    print(f"{share:.0%} of one core, {usage.ru_maxrss / 1e6:.2f} GB. Not seen: {check['unseen']}")
    print(f"The servers fell {lag:.1f} s behind at most. Settled: {check['settled']}")
    print(f"Hit rate {100 * check['hit_tokens'] / check['prompt_tokens']:.1f}, truly {today:.1f}")
    for change in ("Twice the memory", "Route", "Fix"):
        action = next(action for action in check["actions"] if action["what"].startswith(change))
        gain, error = (100 * action[key] / check["prompt_tokens"] for key in _FIGURES)
        bound = "at least " if action["at_least"] else ""
        truth = true_hit_rate(args.servers, seconds, change) - today
        print(f"{change}: {bound}{gain:.1f} +- {error:.1f}, truly {truth:.1f}", flush=True)


if __name__ == "__main__":
    main()
