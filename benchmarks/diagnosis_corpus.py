"""How often the diagnosis is right on agent sessions in real text, by kind of fault.

python -m benchmarks.diagnosis_corpus [SEED ...]
"""

import sys
from collections import Counter, defaultdict

from tests.accounting.corpus.score import score
from tests.accounting.corpus.sessions import FAULTY, HEALTHY

SESSIONS = 10  # of each app
SEEDS = (11, 12, 13)


def main() -> None:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for seed in map(int, sys.argv[1:] or SEEDS):
        for app, counts in score(seed, SESSIONS).counts.items():
            totals[app].update(counts)
            totals["all"].update(counts)
    print("\n| fault | faulty requests | right | lost tokens / gain |\n|---|---:|---:|---:|")
    for app in (*FAULTY, "all"):
        counts = totals[app]
        right = counts["right"] / counts["faulty"]
        ratio = counts["lost"] / counts["gain"]
        print(f"| {app} | {counts['faulty']:,} | {right:.1%} | {ratio:.2f} |")
    print("\n| healthy sessions | requests | blamed |\n|---|---:|---:|")
    for app in (*HEALTHY, "all"):
        print(f"| {app} | {totals[app]['healthy']:,} | {totals[app]['blamed']} |")


if __name__ == "__main__":
    main()
