"""Made-up cgroup trees, in which the replays look for their limits."""

from vllm_kvevents._sandbox.replay import limits

VERSION_2 = ("0::/pod/engine", "30 1 0:26 / {top} rw shared:4 - cgroup2 cgroup2 rw")


def run_in_cgroups(monkeypatch, folder, files, membership=VERSION_2):
    """`files` has texts by their paths below the mounts. `membership` has two files of /proc."""
    top = folder / "the cgroups"
    cgroup, mounts = membership
    proc = {
        "self/cgroup": cgroup,
        "self/mountinfo": mounts.format(top=str(top).replace(" ", r"\040")),
    }
    for parent, texts in ((top, files), (folder / "proc", proc)):
        for name, text in texts.items():
            (parent / name).parent.mkdir(parents=True, exist_ok=True)
            (parent / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "PROC", folder / "proc")
