"""`plan`'s predictions against vLLM's real scheduler, run again with the other settings.

python -m benchmarks.plan_accuracy
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.accounting.fleet import Settings, chats, serve

RECORDED = Settings(servers=2, blocks=1500)
# Each with the error, in points of hit rate, that it has to stay within.
CHANGES = (
    (RECORDED, 1.0),
    *((RECORDED._replace(blocks=blocks), 1.0) for blocks in (750, 3000, 6000)),
    *((RECORDED._replace(offload_blocks=blocks), 1.5) for blocks in (2000, 6000)),
    *((RECORDED._replace(servers=servers), 2.5) for servers in (1, 4)),
    *((RECORDED._replace(servers=servers, routing="cache-aware"), 2.5) for servers in (2, 4)),
)


def predicted_hit_tokens(recording: Path, settings: Settings) -> int:
    if settings.servers == RECORDED.servers and settings.routing == RECORDED.routing:
        settings = settings._replace(routing="recorded")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings._asdict().items()]
    command = [sys.executable, "-m", "vllm_kvevents", "plan", str(recording), "--json", *flags]
    (scenario,) = json.loads(subprocess.check_output(command))["scenarios"]
    return int(scenario["hit_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("seed  servers blocks  tier routing        real   plan  error  running preempted")
    missed = 0
    for seed in args.seeds:
        calls = chats(seed, args.chats)
        with tempfile.TemporaryDirectory() as folder:
            recording = Path(folder) / "run.kvev"
            for settings, bound in CHANGES:
                run = serve(calls, settings)
                if settings == RECORDED:
                    run.record(recording)
                real = 100 * run.hit_tokens / run.prompt_tokens
                plan = 100 * predicted_hit_tokens(recording, settings) / run.prompt_tokens
                missed += abs(plan - real) > bound
                print(
                    "{:4} {:8} {:6} {:5} {:12}".format(seed, *settings),
                    f"{real:6.2f} {plan:6.2f} {plan - real:+6.2f}",
                    f"{run.most_running:8} {run.preemptions:9}",
                    flush=True,
                )
    if missed:
        sys.exit(f"{missed} predictions are outside their bounds")


if __name__ == "__main__":
    main()
