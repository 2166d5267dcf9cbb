"""Short ways to write updates, and to run the commands on them."""

import json
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from vllm_kvevents import analysis
from vllm_kvevents._cli.main import main
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import (
    Admission,
    BlockRemoved,
    BlockStored,
    Ending,
    KVEventBatch,
)
from vllm_kvevents.updates import Batch, Gap, StreamId, Synced, Trouble

COMMAND = [sys.executable, "-m", "vllm_kvevents"]
A, B = StreamId("a"), StreamId("b")
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J\x9b[red]`|\n"


def stored(label, *hashes, parent=None, size=4, request="r", tokens=(), **fields):
    origin, _, promotion = (label or "").partition("/")
    fields = {"medium": "GPU", "group_idx": 0, "request_id": request, **fields}
    labels = {"origin": origin or None, "promotion": promotion or None}
    return BlockStored(list(hashes), parent, list(tokens), size, **labels, **fields)


def new(*hashes, **fields):
    return stored("NEW", *hashes, **fields)


def offloaded(*hashes, **fields):
    return stored(None, *hashes, size=0, request=None, medium="CPU", **fields)


def removed(*hashes, medium="GPU"):
    return BlockRemoved(list(hashes), medium, 0)


def batch(*events, on=A, at=0.0, seq=0):
    return Batch(on, seq, KVEventBatch(at, list(events)))


def landmarks_of(prompt):
    """The hashes of blocks 1 to 8, of four more to each doubling, and of the last block."""
    landmarks = []
    depth = 1
    while depth < len(prompt):
        landmarks.append(prompt[depth - 1])
        depth += 1 if depth < 8 else 2 ** int(math.log2(depth)) // 4
    return (*landmarks, *prompt[-1:])


def admission_of(prompt, hit_blocks=0, *, size=4, **fields):
    """The admission of a prompt of these hashes, which reuses its first `hit_blocks`."""
    facts = {
        "prompt_tokens": len(prompt) * size,
        "hit_tokens": hit_blocks * size,
        "block_size": size,
        "blocks": len(prompt),
        "landmarks": landmarks_of(prompt),
        "hit_hash": prompt[hit_blocks - 1] if hit_blocks else None,
    }
    return Admission(**(facts | fields))


def ended(request, prompt_tokens, output_tokens=1, *, at=0.0, **fields):
    """The record of a request's end."""
    ending = Ending(prompt_tokens, output_tokens, at, "stop", first_token_at=at, **fields)
    return BlockRemoved([], request_id=request, ending=ending)


def served(*computed, hit=(), request="r", size=4, tail=0, on=A, at=0.0, seq=0, **fields):
    """A whole request in one batch: its admission, its stores and its ending.

    The prompt is the blocks that it `hit`, the blocks that it `computed`, and `tail` more tokens.
    """
    prompt = [*hit, *computed]
    prompt_tokens = len(prompt) * size + tail
    fields |= dict(request=request, size=size)
    stores = []
    if hit:
        stores.append(stored("REUSED", *hit, **fields))
    if computed:
        stores.append(new(*computed, parent=hit[-1] if hit else None, **fields))
    stores[0].admission = admission_of(
        prompt, len(hit), size=size, prompt_tokens=prompt_tokens, group=stores[0].group_idx
    )
    return batch(*stores, ended(request, prompt_tokens, at=at), on=on, at=at, seq=seq)


def every_cause(request="cmpl-x-0-0123abcd"):
    """Its last store has 1 duplicate, 2 other_tier, 3 other_server, 4 evicted and 5 cold blocks.

    Each block also meets every later cause's condition, so that the order is tested.
    """
    return [
        Synced(A),
        Synced(B),
        served(*range(1, 11), request="first", at=100),
        batch(offloaded(1, 2, 3), at=100),
        served(*range(1, 7), request="far", on=B, at=101),
        batch(removed(*range(1, 11)), at=110),
        served(1, request="short", at=110),
        served(*range(1, 16), request=request, at=140),
    ]


def hostile_updates():
    stream = StreamId(HOSTILE, 2**64 - 1, HOSTILE)
    store = new(b"\x01", request=HOSTILE, medium=HOSTILE, lora_name=HOSTILE, load_seconds=math.nan)
    odd = new(2, size=2**63, group_idx=2**63), new(3, size=-1), new(), removed()
    return [
        Trouble(HOSTILE, HOSTILE),
        Gap(stream, None, HOSTILE),
        batch(store, store, on=stream, at=2.5e11),
        batch(*odd, on=stream, at=math.nan),
    ]


def summary_of(*updates, tokens=False, **options):
    """What `analysis.report` says of a recording of the updates. `tokens` adds the diagnosis."""
    with tempfile.TemporaryDirectory() as folder:
        path = record(Path(folder, "recording"), updates, tokens=tokens)
        return analysis.report(path, since="all", diagnosis=tokens, **options)


def report_with_rows(*updates):
    """The summary of the updates, and the rows of `report --parquet` with a field a column."""
    from pyarrow import parquet  # the environments of older vLLM releases lack pyarrow

    with tempfile.TemporaryDirectory() as folder:
        summary = summary_of(*updates, parquet=Path(folder, "table"))
        rows = parquet.ParquetFile(Path(folder, "table")).read().to_pylist()
    return summary, [SimpleNamespace(**row) for row in rows]


def nonzero(counts, unit="blocks"):
    return {name: getattr(count, unit) for name, count in counts.items() if getattr(count, unit)}


def record(path, updates, **options):
    with RecordingWriter(path, **options) as writer:
        for update in updates:
            writer.write(update)
    return path


class Commands:
    """Runs commands in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *words, status=0):
        found = main([str(word) for word in words])
        output = self._capsys.readouterr()
        assert found == status, output.err
        return output

    def text(self, *words):
        return self.run(*words).out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"))

    def error(self, *words):
        return self.run(*words, status=1).err


def with_capacity(path, updates, blocks=100, memory=0):
    """A recording in which servers A and B have this many blocks of 4 tokens."""
    with RecordingWriter(path) as writer:
        for stream in (A, B):
            writer.write_capacity(stream.source, 0, Capacity(blocks, 4, memory))
        for update in updates:
            writer.write(update)
    return path
