"""The report against a count made without vLLM, and how `report` and `explain` scale.

python -m benchmarks.accounting TRACE.jsonl
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from vllm_kvevents._recording.reader import RecordingFile
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import BlockStored, decode
from vllm_kvevents.updates import Batch, StreamId, Synced

BLOCK = 512
SCALE = 10
_REPEATS = 5
# A child's peak memory starts at its parent's, so a small process has to start the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
_COMMAND = (sys.executable, "-m", "vllm_kvevents")

Row = dict[str, Any]


def count_by_hand(rows: list[Row]) -> Counter[str]:
    """Full blocks by what becomes of them in an unlimited cache, from the ids alone."""
    counts: Counter[str] = Counter()
    seen: set[int] = set()
    for row in rows:
        ids = row["hash_ids"][: row["input_length"] // BLOCK]
        hits = next((index for index, id_ in enumerate(ids) if id_ not in seen), len(ids))
        # vLLM computes a prompt's last token, and with it the whole block that it is in.
        again = hits * BLOCK == row["input_length"] > 0
        counts.update(reused=hits - again, duplicate=int(again), cold=len(ids) - hits)
        seen.update(ids)
    return counts


def record(rows: list[Row], path: Path, *, servers: int, blocks: int) -> None:
    """Serve the prompts in turn on real schedulers, and record them at the trace's times."""
    from tests.harness.engine import Engine
    from tests.harness.groups import full

    length = max(row["input_length"] for row in rows) + BLOCK
    options = dict(blocks=blocks, budget=length, max_len=length, publisher={"buffer_steps": 1})
    engines = {
        StreamId(f"server-{number}"): Engine([full(BLOCK)], **options) for number in range(servers)
    }
    seqs: Counter[StreamId] = Counter()
    with RecordingWriter(path) as writer:
        for stream in engines:
            writer.write(Synced(stream))
        for number, row in enumerate(rows):
            stream, engine = list(engines.items())[number % servers]
            prompt: list[int] = []
            for id_ in row["hash_ids"]:
                prompt += [id_] * BLOCK
            engine.add(prompt[: row["input_length"]], name=f"cmpl-{number}-0-0123abcd")
            while engine.busy:
                engine.advance()
            for batch in map(decode, engine.receive()):
                batch.ts = row["timestamp"] / 1000
                writer.write(Batch(stream, seqs[stream], batch))
                seqs[stream] += 1
    for engine in engines.values():
        engine.__exit__()


def repeat_recording(source: Path, target: Path, times: int) -> None:
    """The recording again and again, each time later and with other hashes and ids."""

    def changed(event: Any, turn: int) -> Any:
        fields = {"block_hashes": [each ^ turn for each in event.block_hashes]}
        if isinstance(event, BlockStored):
            parent = event.parent_block_hash
            fields["parent_block_hash"] = parent and parent ^ turn
        if event.request_id:
            fields["request_id"] = event.request_id.replace("cmpl-", f"cmpl-{turn}.")
        if ending := getattr(event, "ending", None):
            times = {name: getattr(ending, name) for name in ("first_token_at", "ended_at")}
            later = {name: time + turn * span for name, time in times.items() if time}
            fields["ending"] = msgspec.structs.replace(ending, **later)
        if admission := event.admission:
            fields["admission"] = msgspec.structs.replace(
                admission,
                landmarks=[each ^ turn for each in admission.landmarks],
                hit_hash=admission.hit_hash and admission.hit_hash ^ turn,
                arrived_at=admission.arrived_at and admission.arrived_at + turn * span,
            )
        if turn and getattr(event, "cached", None):  # the earlier turns' blocks are still there
            fields["cached"] = None
        return msgspec.structs.replace(event, **fields)

    span = max(update.batch.ts for update in RecordingFile(source) if isinstance(update, Batch))
    with RecordingWriter(target) as writer:
        for turn in range(times):
            for update in RecordingFile(source):
                if isinstance(update, Batch):
                    update.batch.ts += turn * span
                    update.batch.events = [changed(e, turn) for e in update.batch.events]
                writer.write(update)


def repeated_rows(rows: list[Row], times: int) -> Iterator[str]:
    for turn in range(times):
        for row in rows:
            ids = [id_ * SCALE + turn for id_ in row["hash_ids"]]
            yield json.dumps({**row, "hash_ids": ids}) + "\n"


def compare(rows: list[Row], recording: Path) -> None:
    report = json.loads(subprocess.check_output([*_COMMAND, "report", recording, "--json"]))
    found, expected = report["origins"] | report["causes"], count_by_hand(rows)
    print(f"{'blocks':<14} {'report':>9} {'by hand':>9}")
    names = ["reused", *report["causes"]]
    for name in names:
        print(f"{name:<14} {found[name]['blocks']:>9,} {expected[name]:>9,}", flush=True)
    if any(found[name]["blocks"] != expected[name] for name in names):
        sys.exit("they differ")


def measure(sizes: list[tuple[object, ...]]) -> list[tuple[float, ...]]:
    return measure_commands([(*_COMMAND, *arguments) for arguments in sizes], _REPEATS)


def measure_commands(commands: list[tuple[object, ...]], repeats: int) -> list[tuple[float, ...]]:
    """Median CPU seconds and peak megabytes. They take turns, so drift falls on all alike."""

    def run(command: tuple[object, ...]) -> list[float]:
        measured = [sys.executable, "-c", _MEASURE, *map(str, command)]
        return list(map(float, subprocess.check_output(measured).split()))

    turns = [list(map(run, commands)) for _ in range(repeats)]
    return [tuple(map(median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True)]


def scale(rows: list[Row], folder: Path) -> None:
    commands: dict[str, list[tuple[object, ...]]] = {}
    for times in (1, SCALE):
        unlimited, fleet, trace = (folder / f"{times}.{n}" for n in ("unlimited", "fleet", "jsonl"))
        repeat_recording(folder / "unlimited.kvev", unlimited, times)
        repeat_recording(folder / "fleet.kvev", fleet, times)
        with trace.open("w") as file:
            file.writelines(repeated_rows(rows, times))
        files = ("--html", folder / "page.html", "--parquet", folder / "table.parquet")
        for name, arguments in {
            "report, unlimited cache": ("report", unlimited),
            "report, two small caches": ("report", fleet),
            "  with --html and --parquet": ("report", fleet, *files),
            "explain, recording": ("explain", fleet, f"cmpl-{times - 1}.{len(rows) - 1}"),
            "explain, trace": ("explain", trace, times * len(rows) - 1),
        }.items():
            commands.setdefault(name, []).append(arguments)
    print(
        f"\n{'':<28} {'CPU s':>7} {f'x{SCALE}':>7} {'ratio':>6} {'MB':>7} {'x10':>7} {'ratio':>6}"
    )
    for name, sizes in commands.items():
        pairs = zip(*measure(sizes), strict=True)
        print(f"{name:<28}", *(f"{a:7.1f} {b:7.1f} {b / a:6.1f}" for a, b in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--blocks", type=int, default=4000, help="the size of each small cache")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the recordings in")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with args.trace.open() as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=args.keep is None)
        room = sum(len(row["hash_ids"]) for row in rows) + 1
        record(rows, folder / "unlimited.kvev", servers=1, blocks=room)
        compare(rows, folder / "unlimited.kvev")
        record(rows, folder / "fleet.kvev", servers=2, blocks=args.blocks)
        scale(rows, folder)


if __name__ == "__main__":
    main()
