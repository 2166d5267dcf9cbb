"""Short ways to write updates, and to run the commands on them."""

import json
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from vllm_kvevents import analysis
from vllm_kvevents._cli.main import main
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import BlockRemoved, BlockStored, KVEventBatch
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


def every_cause(request="cmpl-x-0-0123abcd"):
    """Its last store has 1 duplicate, 2 other_tier, 3 other_server, 4 evicted and 5 cold blocks.

    Each block also meets every later cause's condition, so that the order is tested.
    """
    return [
        Synced(A),
        Synced(B),
        batch(new(*range(1, 11), request="first"), offloaded(1, 2, 3), at=100),
        batch(new(*range(1, 7), request="far"), on=B, at=101),
        batch(removed(*range(1, 11)), new(1, request="short"), at=110),
        batch(new(*range(1, 16), request=request), at=140),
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
