"""What the diagnosis adds to `report`, and how it scales.

python -m benchmarks.diagnosis
"""

import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from vllm_kvevents import HashScheme, block_hashes
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import Admission, BlockStored, KVEventBatch
from vllm_kvevents.updates import Batch, StreamId, Synced

from .accounting import measure_commands

BLOCK = 16
TOKENS = 3_000_000  # in the smaller recording of each kind
STREAM = StreamId("engine")

Prompts = Callable[[random.Random], Iterator[list[int]]]


def words(pick: random.Random, count: int) -> list[int]:
    return pick.choices(range(150_000), k=count)


def chats(pick: random.Random) -> Iterator[list[int]]:
    """Ordinary traffic: a shared system prompt, and five turns."""
    system = words(pick, 1000)
    while True:
        prompt = system
        for _ in range(5):
            prompt = prompt + words(pick, 400)
            yield prompt


def stamped(pick: random.Random) -> Iterator[list[int]]:
    """The same chats, each request of which breaks near its start."""
    return (prompt[:9] + words(pick, pick.randint(3, 6)) + prompt[9:] for prompt in chats(pick))


def short_stamped(pick: random.Random) -> Iterator[list[int]]:
    system = words(pick, 250)
    while True:
        yield words(pick, pick.randint(3, 6)) + system + words(pick, 50)


def one_token(pick: random.Random) -> Iterator[list[int]]:
    """Long prompts of one token, with others strewn in."""
    while True:
        prompt = [7] * 100_000
        for position in pick.sample(range(len(prompt)), 200):
            prompt[position] = pick.randrange(150_000)
        yield prompt


KINDS: dict[str, Prompts] = {
    "chats": chats,
    "chats with a timestamp": stamped,
    "300 tokens, with a timestamp": short_stamped,
    "one token repeated": one_token,
}


def record(prompts: Iterator[list[int]], tokens: int, path: Path) -> None:
    """The events of an engine that never evicts, and reports reuse by hashes."""
    cached = set()
    with RecordingWriter(path, tokens=True) as writer:
        writer.write(Synced(STREAM))
        for number, prompt in enumerate(prompts):
            hashes = block_hashes(prompt[:-1], HashScheme(BLOCK))
            hit = sum(block_hash in cached for block_hash in hashes)
            cached.update(hashes)
            rest = prompt[hit * BLOCK : len(hashes) * BLOCK]
            parent = hashes[hit - 1] if hit else None
            reused = BlockStored(hashes[:hit], None, [], BLOCK, origin="REUSED")
            new = BlockStored(hashes[hit:], parent, rest, BLOCK, origin="NEW")
            events = [event for event in (reused, new) if event.block_hashes]
            for event in events:
                event.request_id = f"cmpl-{number}"
            events[0].admission = Admission(len(prompt) - 1, hit * BLOCK)
            writer.write(Batch(STREAM, number, KVEventBatch(float(number), list(events))))
            tokens -= len(prompt)
            if tokens <= 0:
                return


def main() -> None:
    print(f"\n{'prompts':<30} {'tokens':>11}  plain s  diagnosed  ratio  plain MiB  diagnosed")
    with tempfile.TemporaryDirectory() as folder:
        for name, prompts in KINDS.items():
            for tokens in (TOKENS, 10 * TOKENS):
                path = Path(folder, f"{name}{tokens}.kvev")
                record(prompts(random.Random(0)), tokens, path)
                report = (sys.executable, "-m", "vllm_kvevents", "report", path)
                plain, diagnosed = measure_commands([(*report, "--no-diagnosis"), report], 3)
                plain_seconds, plain_memory = plain
                seconds, memory = diagnosed
                print(
                    f"{name:<30} {tokens:11,} {plain_seconds:8.2f} {seconds:10.2f}"
                    f" {seconds / plain_seconds:6.2f} {plain_memory:10.0f} {memory:10.0f}",
                    flush=True,
                )
                path.unlink()


if __name__ == "__main__":
    main()
