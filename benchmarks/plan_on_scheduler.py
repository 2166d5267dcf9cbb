"""The speed of `plan` on vLLM's scheduler, beside stepping that a token at a time.

python -m benchmarks.plan_on_scheduler
"""

import argparse
import contextlib
import json
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.accounting import SCALE, repeat_recording
from tests.harness.engine import SAMPLED_TOKEN, Engine
from tests.harness.groups import full, sliding
from vllm_kvevents._recording.excerpt import Excerpt
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents._requests.run import DEFAULT_HISTORY
from vllm_kvevents._requests.streams import RecordedRun
from vllm_kvevents._sandbox.replay.schedulers import LocalSchedulers
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, StreamId, Synced

OUTPUTS = 300
TURNS = 5
SESSIONS = 250
_ENGINE = dict(blocks=30_000, budget=8192, max_len=8192, seqs=256, async_scheduling=True)
_PLAN = (sys.executable, "-m", "vllm_kvevents", "plan")


def prompts(count: int) -> Iterator[list[int]]:
    """Chats that take turns. Each prompt holds the replies before it."""
    pick = random.Random(0)

    def text(least: int, most: int) -> list[int]:
        return pick.choices(range(10, 50_000), k=pick.randint(least, most))

    systems = [text(500, 1500) for _ in range(8)]
    while True:
        histories = [list(pick.choice(systems)) for _ in range(SESSIONS)]
        for history in (each for _ in range(TURNS) for each in pick.sample(histories, SESSIONS)):
            history += text(50, 500)
            yield list(history)
            history += [SAMPLED_TOKEN] * OUTPUTS
            count -= 1
            if not count:
                return


def serve(count: int, at_once: int, recording: Path | None) -> float:
    """Step a window model a token at a time. Returns the CPU seconds that it took."""
    waiting = deque(prompts(count))
    stream = StreamId("server")
    with contextlib.ExitStack() as stack:
        groups = [sliding(16, 128), full(16)]
        engine = stack.enter_context(Engine(groups, events=bool(recording), **_ENGINE))
        writer = recording and stack.enter_context(RecordingWriter(recording))
        if writer:
            writer.write(Synced(stream))
        started = time.process_time()
        seq = 0
        while waiting or engine.busy:
            if waiting and len(engine.scheduler.requests) < at_once:
                engine.add(waiting.popleft(), outputs=OUTPUTS)
            engine.advance()
            for payload in engine.receive() if writer else ():
                writer.write(Batch(stream, seq, decode(payload)))
                seq += 1
        return time.process_time() - started


def replay_seconds(recording: Path) -> tuple[float, float]:
    """The CPU seconds of one replay of the recorded setup, and its error in points."""
    (workload,) = RecordedRun(Excerpt([recording]), DEFAULT_HISTORY).read_workloads()
    before = sum(psutil.Process().cpu_times()[:4])
    (served,) = LocalSchedulers().replay(workload, [workload.today], lambda done: None)
    error = 100 * (served.hit_tokens - workload.observed_hit_tokens) / workload.prompt_tokens
    return sum(psutil.Process().cpu_times()[:4]) - before, error


def whole_plan(recording: Path) -> str:
    """Run the command, and sample the memory of all its processes."""
    started = time.monotonic()
    peak = 0
    with tempfile.TemporaryFile() as output:
        plan = psutil.Popen([*_PLAN, recording, "--json"], stdout=output, stderr=subprocess.DEVNULL)
        while plan.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                everyone = [plan, *plan.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in everyone))
            time.sleep(2)
        output.seek(0)
        answer = json.load(output)
    return (
        f"{len(answer['scenarios'])} scenarios on {answer['requests']:,} requests in "
        f"{time.monotonic() - started:.0f} s, with at most {peak / 1e6:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="of the whole plan, or 0")
    parser.add_argument("--keep", type=Path, help="a folder to leave the recordings in")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        print("at once  ms a request: stepped  replayed  ratio  error")
        for at_once, count in ((4, 300), (32, 600), (128, 1000)):
            recording = folder / f"{at_once}.kvev"
            if not recording.exists():
                serve(count, at_once, recording)
            stepped = serve(count, at_once, None)
            replayed, error = replay_seconds(recording)
            print(
                f"{at_once:7} {1e3 * stepped / count:22.1f} {1e3 * replayed / count:9.1f}",
                f"{stepped / replayed:6.1f} {error:+6.2f}",
                flush=True,
            )
        if args.requests:
            recording, longer = folder / "plan.kvev", folder / "longer.kvev"
            if not recording.exists():
                serve(args.requests, 32, recording)
                repeat_recording(recording, longer, SCALE)
            print("A default plan:", whole_plan(recording), flush=True)
            print(f"At {SCALE} times the input:", whole_plan(longer))


if __name__ == "__main__":
    main()
