"""The built wheel as a user gets it: with no constraints, and with the lowest bounds."""

import re
import subprocess
import tomllib
import urllib.request
from pathlib import Path

import pytest

from tests.plain.made_up import A, batch, new, record
from tests.server.helpers import Process
from vllm_kvevents import HashScheme, block_hashes
from vllm_kvevents._sandbox.launch import MODEL_DIR
from vllm_kvevents.updates import Synced

ROOT = Path(__file__).parents[2]
EXTRAS = set(
    tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
)

pytestmark = pytest.mark.installs


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def install(wheel, folder, extras, *options):
    (folder / "wanted.txt").write_text(f"vllm-kvevents[{','.join(extras)}] @ {wheel.as_uri()}\n")
    run("uv", "venv", "--quiet", "env", cwd=folder)
    run("uv", "pip", "install", "--python", "env", "-r", "wanted.txt", *options, cwd=folder)
    return folder / "env/bin"


def two_prompts_that_differ_early(path):
    first = list(b"It is 10:00. " + b"The same words follow in both prompts. " * 8)[:320]
    second = [*first[:6], ord("2"), *first[7:]]
    stores = [
        new(*range(start, start + 20), size=16, tokens=tokens, request=name)
        for start, tokens, name in ((1, first, "first"), (100, second, "second"))
    ]
    return record(path, [Synced(A), *map(batch, stores)], tokens=True)


def use_each_extra(programs, folder):
    command = programs / "vllm-kvevents"
    path = two_prompts_that_differ_early(folder / "run.kvev")
    assert "It is" in run(command, "explain", path, "second", "--tokenizer", MODEL_DIR)
    (folder / "log").write_text(
        2 * f'{{"messages": [{{"role": "user", "content": "{"a" * 40}"}}]}}\n'
    )
    report = run(command, "report", folder / "log", "--tokenizer", MODEL_DIR, "--block-size", "16")
    assert "48 of 116" in report
    run(command, "report", path, "--parquet", folder / "table")
    assert (folder / "table").read_bytes().startswith(b"PAR1")
    assert "640" in run(command, "top", path)
    with Process([command, "export", path, "--port", "0"]) as exporter:
        url = exporter.expect("serving").split()[-1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            assert re.search(rb'kvevents_tokens_total\S*"new"\S* 640', reply.read())
    with Process([command, "record", "ipc://nowhere", "-o", "keyed"], cwd=folder) as recorder:
        recorder.expect("recording to")
    assert recorder.returncode == 0
    script = "from vllm_kvevents import *; print(block_hashes([1], HashScheme(1, 'sha256_cbor')))"
    return run(programs / "python", "-c", script, cwd=folder)


def test_with_the_newest_of_everything(wheel, tmp_path):
    # The `engine` extra takes its own environment, since vLLM holds some libraries back.
    assert use_each_extra(install(wheel, tmp_path, EXTRAS - {"engine"}), tmp_path) == hashed()


def test_with_the_oldest_of_everything(wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = EXTRAS - {"engine"}
    needs = [need for name in extras for need in project["optional-dependencies"][name]]
    lowest = [need.replace(">=", "==") for need in (*project["dependencies"], *needs)]
    assert use_each_extra(install(wheel, tmp_path, extras, *lowest), tmp_path) == hashed()


def test_the_engine_extra_runs_the_sandbox_beside_all_others(wheel, tmp_path):
    programs = install(wheel, tmp_path, EXTRAS)
    assert use_each_extra(programs, tmp_path) == hashed()
    events = '{"enable_kv_cache_events": true, "endpoint": "tcp://*:0"}'
    words = ["sandbox", "--uds", "http", "--kv-events-config", events]
    with Process([programs / "vllm-kvevents", *words], cwd=tmp_path) as server:
        server.expect("kvevents is active", timeout=500)


def hashed():
    return f"{block_hashes([1], HashScheme(1, 'sha256_cbor'))}\n"
