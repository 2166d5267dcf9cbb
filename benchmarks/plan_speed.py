"""The CPU time of `plan` beside that of its peers, and at ten times the input.

python -m benchmarks.plan_speed TRACE.jsonl --simulator PATH/TO/kvcache-simulator
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.accounting import SCALE, measure_commands, repeat_recording

_PLAN = (sys.executable, "-m", "vllm_kvevents", "plan")
_FLEET = ("--servers", 8, "--blocks", 4000, "--routing")
_SIX_SIZES = (
    *("--model", "llama-3.1-8b", "--kv-precision", "bf16_fp16", "--block-size", 512),
    *("--policies", "lru", "--budgets-gib", "62.5,250,500,1000,2000,4000"),
)
_DYNAMO = """
import sys
from dynamo._core import run_mocker_trace_replay
engine = {"engine": {"block_size": 512, "num_gpu_blocks": 4000}}
run_mocker_trace_replay(
    [sys.argv[1]], extra_engine_args=engine, num_workers=8, router_mode=sys.argv[2],
    trace_block_size=512,
)
"""


def repeat_trace(source: Path, target: Path) -> None:
    """The trace again and again, each time later and with other ids."""
    with source.open() as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    span = rows[-1]["timestamp"] + 1
    with target.open("w") as file:
        for turn in range(SCALE):
            for row in rows:
                ids = [id_ * SCALE + turn for id_ in row["hash_ids"]]
                changes = {"hash_ids": ids, "timestamp": row["timestamp"] + turn * span}
                file.write(json.dumps(row | changes) + "\n")


def compare(title: str, pairs: dict[str, list[tuple[object, ...]]], repeats: int) -> None:
    print(f"\n{title:<36} {'CPU s':>13} {'ratio':>6} {'peak MB':>13}")
    for name, commands in pairs.items():
        (seconds, memory), (other_seconds, other_memory) = measure_commands(commands, repeats)
        print(
            f"{name:<36} {seconds:6.2f} {other_seconds:6.2f} {other_seconds / seconds:6.1f}",
            f"{memory:6.0f} {other_memory:6.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--simulator", default=shutil.which("kvcache-simulator"))
    parser.add_argument("--recording", type=Path, help="a recording to scale up as well")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.simulator is None:
        parser.error("install kvcache-simulator, or name its program with --simulator")

    def dynamo(routing: str, mode: str) -> list[tuple[object, ...]]:
        ours = (*_PLAN, args.trace, *_FLEET, routing)
        return [ours, (sys.executable, "-c", _DYNAMO, args.trace, mode)]

    simulator = (args.simulator, "run", "--trace", args.trace, *_SIX_SIZES)
    peers = {
        "whole curve, kvcache-simulator": [(*_PLAN, args.trace), simulator],
        "8 servers round-robin, Dynamo": dynamo("round-robin", "round_robin"),
        "8 servers cache-aware, Dynamo": dynamo("cache-aware", "kv_router"),
    }
    compare("plan, and its peer", peers, args.repeats)
    with tempfile.TemporaryDirectory() as folder:
        traces = (args.trace, Path(folder) / "long.jsonl")
        repeat_trace(*traces)
        sizes = {
            "whole curve": [(*_PLAN, each) for each in traces],
            "8 servers cache-aware": [(*_PLAN, each, *_FLEET, "cache-aware") for each in traces],
        }
        if args.recording:
            recordings = (args.recording, Path(folder) / "long.kvev")
            repeat_recording(*recordings, SCALE)
            sizes["recording, no flags"] = [(*_PLAN, each) for each in recordings]
        compare(f"the input, and {SCALE} times it", sizes, args.repeats)


if __name__ == "__main__":
    main()
