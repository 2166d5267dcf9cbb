"""`export` and `record` beside a fleet whose servers are replaced, until 1,000 have been.

python -m benchmarks.fleet_soak [--replacements 1000]

It fails unless memory, descriptors and series stay flat, and the fleet's total never falls.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.plain.servers import PROMPT_BLOCKS, Servers

from .fleet import COMMAND, Command, scrape, wait_until

SERVERS = 64
REPLACED_AT_ONCE = 40
BATCHES_A_SECOND = 500
HISTORY = 20_000  # small enough to be full early on
LEAVES_WITHIN_SECONDS = 15
ALLOWED_MEMORY_GROWTH = 1.1
ALLOWED_EXTRA_DESCRIPTORS = 8  # for look-ups that happen to be under way


class Sample(NamedTuple):
    replaced: int
    export_mb: int
    record_mb: int
    export_descriptors: int
    record_descriptors: int
    series: int
    fleet_blocks: int
    seconds_to_leave: float


def read_metrics(exporter: Command) -> tuple[set[str], int, int]:
    """The servers that any series names, the number of series, and the fleet's blocks."""
    families = text_string_to_metric_families(scrape(exporter.metrics_url))
    samples = [sample for family in families for sample in family.samples]
    sources = {sample.labels.get("source", "") for sample in samples}
    blocks = sum(each.value for each in samples if each.name == "kvevents_fleet_blocks_total")
    return {each for each in sources if each.startswith("http")}, len(samples), int(blocks)


def write_targets(path: Path, servers: Servers) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps([{"targets": servers.urls}]))
    draft.replace(path)


def soak(servers: Servers, targets: Path, commands: list[Command], total: int) -> list[Sample]:
    exporter, _ = commands
    samples = []
    print(*Sample._fields)
    for replaced in range(REPLACED_AT_ONCE, total + 1, REPLACED_AT_ONCE):
        servers.start(REPLACED_AT_ONCE)
        servers.stop(REPLACED_AT_ONCE)
        write_targets(targets, servers)
        started = time.monotonic()
        wait_until(lambda: all(each.in_step == set(servers.urls) for each in commands))
        wait_until(lambda: read_metrics(exporter)[0] == set(servers.urls), LEAVES_WITHIN_SECONDS)
        seconds = time.monotonic() - started
        time.sleep(3)  # for the recorder's own reading of the list
        sample = Sample(
            replaced,
            *(round(each.process.memory_info().rss / 1e6) for each in commands),
            *(each.process.num_fds() for each in commands),
            *read_metrics(exporter)[1:],
            round(seconds, 1),
        )
        samples.append(sample)
        print(*(f"{value:{len(name)}}" for name, value in sample._asdict().items()), flush=True)
    return samples


def check(samples: list[Sample]) -> None:
    """The last third is compared with the first, in which caches and histories fill up."""
    third = len(samples) // 3
    early = Sample(*map(max, zip(*samples[:third], strict=True)))
    late = Sample(*map(max, zip(*samples[-third:], strict=True)))
    assert late.export_mb <= ALLOWED_MEMORY_GROWTH * early.export_mb
    assert late.record_mb <= ALLOWED_MEMORY_GROWTH * early.record_mb
    assert late.export_descriptors <= early.export_descriptors + ALLOWED_EXTRA_DESCRIPTORS
    assert late.record_descriptors <= early.record_descriptors + ALLOWED_EXTRA_DESCRIPTORS
    assert late.series == early.series
    totals = [sample.fleet_blocks for sample in samples]
    assert totals == sorted(totals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replacements", type=int, default=1000)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = stack.enter_context(Servers(SERVERS))
        targets = folder / "targets.json"
        write_targets(targets, servers)
        commands = [
            Command("export", f"file:{targets}", "--port", 0, "--history", HISTORY),
            Command("record", f"file:{targets}", "-o", folder / "events", "--rotate-every", "10s"),
        ]
        for command in commands:
            stack.callback(command.stop)
        wait_until(lambda: all(each.has("servers", SERVERS) for each in commands))
        servers.set_rate(BATCHES_A_SECOND)
        samples = soak(servers, targets, commands, args.replacements)
        sent = servers.set_rate(0) * PROMPT_BLOCKS
        time.sleep(2)
        exported = read_metrics(commands[0])[2]
        commands[1].stop()
        report = subprocess.check_output([*COMMAND, "report", folder / "events", "--json"])
    recorded = json.loads(report)["origins"]["new"]["blocks"]
    print(f"blocks sent {sent:,}, exported {exported:,}, recorded {recorded:,}")
    check(samples)
    assert max(exported, recorded) <= sent


if __name__ == "__main__":
    main()
