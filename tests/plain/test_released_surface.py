"""The names, flags, keys and metrics that the manual shows, and that users may rely on.

Adding to it passes. Removing, renaming or reordering fails, and the fix is then in the product:
these expectations only ever grow. The tests use public names and commands alone.
"""

import argparse
import json
import pkgutil
import re
import runpy
import subprocess
import sys
from importlib import import_module
from inspect import iscoroutinefunction
from pathlib import Path
from typing import get_args

import duckdb
import pytest
from msgspec import msgpack
from prometheus_client.parser import text_string_to_metric_families

from tests.plain.format_1 import HEADER, record_frame
from tests.plain.signatures import assert_compatible
from vllm_kvevents import AsyncSubscriber, Health, Subscriber, schema, updates

# Has every cause and every type of update. Its request `x` has a timeline and overlaps.
RECORDING = Path(__file__).parent / "data" / "format-1.kvev"


def public(name):
    return pkgutil.resolve_name(f"vllm_kvevents.{name}")


def command(*words):
    words = [sys.executable, "-m", "vllm_kvevents", *map(str, words)]
    return subprocess.check_output(words, text=True)


# The library

NAMES = {
    "vllm_kvevents": "AsyncSubscriber CacheMirror Health Location Source Subscriber",
    "vllm_kvevents.schema": "MAX_PAYLOAD_BYTES AllBlocksCleared BlockHash BlockRemoved BlockStored "
    "DecodeError Event KVEventBatch Origin Promotion decode",
    "vllm_kvevents.updates": "Batch Gap Notice Restarted Snapshot Stale StreamId Synced Trouble "
    "Update",
}

CALLS = {
    "Subscriber": lambda sources, *, tokens=True, timeout=5.0: ...,
    "Subscriber.receive": lambda self, timeout=None: ...,
    "Subscriber.close": lambda self: ...,
    "AsyncSubscriber": lambda sources, *, tokens=True, timeout=5.0: ...,
    "AsyncSubscriber.receive": lambda self, timeout=None: ...,
    "AsyncSubscriber.close": lambda self: ...,
    "CacheMirror": lambda *, max_blocks=50_000_000: ...,
    "CacheMirror.apply": lambda self, update: ...,
    "CacheMirror.blocks": lambda self, stream: ...,
    "CacheMirror.health": lambda self, stream: ...,
    "CacheMirror.locate": lambda self, block_hash: ...,
    "CacheMirror.longest_prefix": lambda self, hashes, *, medium=None, group=0: ...,
    "CacheMirror.streams": lambda self: ...,
    "schema.decode": lambda payload: ...,
}


# The arguments of a struct are its fields, in their order.
STRUCTS = {
    "Source": lambda address, *, replay=None, snapshot=None, topic="", bind=False: ...,
    "Location": lambda stream, medium, group, copies: ...,
    "schema.KVEventBatch": lambda ts, events, data_parallel_rank=None, publisher_id=None: ...,
    "updates.StreamId": lambda source, rank=0, topic="": ...,
    "updates.Batch": lambda stream, seq, batch: ...,
    "updates.Snapshot": lambda stream, seq, batches: ...,
    "updates.Gap": lambda stream, missed, reason: ...,
    "updates.Restarted": lambda stream: ...,
    "updates.Stale": lambda stream, reason: ...,
    "updates.Synced": lambda stream: ...,
    "updates.Trouble": lambda source, reason: ...,
}

OTHER_MEMBERS = {
    "Subscriber": "__enter__ __exit__ __iter__ discarded",
    "AsyncSubscriber": "__aenter__ __aexit__ __aiter__ discarded",
    "CacheMirror": "__contains__",
    "schema.KVEventBatch": "unknown_events",
}

UNIONS = {
    "schema.Event": "BlockStored BlockRemoved AllBlocksCleared",
    "schema.BlockHash": "bytes int",
    "updates.Notice": "Gap Restarted Stale Synced Trouble",
    "updates.Update": "Batch Snapshot Gap Restarted Stale Synced Trouble",
}

ENUMS = {
    Health: {"EXACT": "exact", "PARTIAL": "partial", "STALE": "stale"},
    schema.Origin: {"NEW": "NEW", "REUSED": "REUSED", "PROMOTED": "PROMOTED"},
    schema.Promotion: {"LOADED": "LOADED", "IN_PLACE": "IN_PLACE"},
}


@pytest.mark.parametrize("module_name", NAMES)
def test_names(module_name):
    module = import_module(module_name)
    for name in NAMES[module_name].split():
        assert name in module.__all__
        assert hasattr(module, name)


@pytest.mark.parametrize("name", CALLS)
def test_arguments(name):
    assert_compatible(public(name), CALLS[name])


@pytest.mark.parametrize("name", STRUCTS)
def test_fields(name):
    assert_compatible(public(name), STRUCTS[name])


@pytest.mark.parametrize("name", OTHER_MEMBERS)
def test_other_members(name):
    assert set(OTHER_MEMBERS[name].split()) <= set(dir(public(name)))


@pytest.mark.parametrize("name", UNIONS)
def test_unions(name):
    assert set(UNIONS[name].split()) <= {member.__name__ for member in get_args(public(name))}


@pytest.mark.parametrize("enum", ENUMS)
def test_enum_values(enum):
    # Each member is compared with plain text, as users do.
    found = [(member.name, member) for member in enum if member.name in ENUMS[enum]]
    assert found == list(ENUMS[enum].items())


def test_what_signatures_do_not_show():
    assert issubclass(schema.DecodeError, ValueError)
    assert updates.StreamId("a") == ("a", 0, "")
    assert public("Location")("a", "GPU", 0, 1) == ("a", "GPU", 0, 1)
    assert iscoroutinefunction(AsyncSubscriber.receive)
    assert not iscoroutinefunction(AsyncSubscriber.close)
    assert not iscoroutinefunction(Subscriber.receive)


# The commands. A flag whose default is False is a switch, and any other takes a value.

REQUIRED = "required"
REPEATABLE = "repeatable"
SOURCE_FLAGS = {"--replay": REPEATABLE, "--snapshot": REPEATABLE, "--topic": "", "--bind": False}
HISTORY = {"--history": 2_000_000}
FLAGS = {
    "demo": {},
    "sandbox": {"--layout": "full"},
    "patch": {"--vllm-root": None},
    "tail": {
        **SOURCE_FLAGS,
        "--json": False,
        "--origin": REPEATABLE,
        "--request": None,
        "--tokens": False,
    },
    "relay": {
        **SOURCE_FLAGS,
        "--publish": REQUIRED,
        "--connect": False,
        "--serve-replay": None,
        "--serve-snapshots": None,
    },
    "record": {**SOURCE_FLAGS, "-o": REQUIRED, "--output": REQUIRED, "--tokens": False},
    "report": {**HISTORY, "--json": False, "--html": None, "--parquet": None},
    "explain": {**HISTORY, "--top-k": 5, "--window": 3, "--json": False},
    "top": {**SOURCE_FLAGS, **HISTORY},
    "export": {**SOURCE_FLAGS, **HISTORY, "--host": "127.0.0.1", "--port": 9557},
}

# Each of these must parse. Together they have every positional argument and every choice.
COMMAND_LINES = [
    "demo",
    *(f"sandbox --layout {layout}" for layout in ("full", "sliding", "mamba")),
    *(f"patch {action}" for action in ("apply", "revert", "status", "diff")),
    "tail SOURCE",
    "tail SOURCE SOURCE --origin NEW --origin REUSED --origin PROMOTED --origin new",
    "relay SOURCE --publish ENDPOINT",
    "record SOURCE -o FILE",
    "record SOURCE SOURCE --output FILE",
    "report FILE",
    "explain FILE REQUEST_ID",
    "top SOURCE",
    "top SOURCE SOURCE",
    "export SOURCE",
    "export SOURCE SOURCE",
]


@pytest.fixture(scope="module")
def parser():
    """The parser that `python -m vllm_kvevents` builds, caught before it parses anything."""

    class CaughtError(Exception):
        pass

    def catch(self, *args, **kwargs):
        raise CaughtError(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CaughtError) as caught:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", catch)
        runpy.run_module("vllm_kvevents", run_name="__main__")
    return caught.value.args[0]


@pytest.mark.parametrize("name", FLAGS)
def test_flags_and_their_defaults(parser, name):
    # argparse has no public way to list a parser's arguments.
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    actions = commands.choices[name]._option_string_actions
    for flag, default in FLAGS[name].items():
        action = actions[flag]
        assert (action.nargs == 0) == (default is False), flag
        if default == REPEATABLE:
            assert isinstance(action, argparse._AppendAction), flag
            assert not action.default, flag
        elif default != REQUIRED:
            assert action.default == default, flag


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_command_lines(parser, line):
    _, unrecognised = parser.parse_known_args(line.split())
    assert unrecognised == []


def test_version_flag():
    assert re.fullmatch(r"\d+\.\d+\S*\n", command("--version"))


# JSON. A shape is text that lists keys, a dict that gives the shapes under further keys, a list
# that gives the shape of its items, or a tuple of shapes that all hold.

COUNT = "blocks tokens"
COUNTS = {
    "origins": dict.fromkeys(("new", "reused", "loaded", "in_place", "unlabelled"), COUNT),
    "causes": dict.fromkeys(("duplicate", "other_tier", "other_server", "evicted", "cold"), COUNT),
}
AGES = {"eviction_ages": "up_to_seconds blocks total_seconds"}
TIER = ("medium group counted resident_blocks removed_blocks", COUNTS)
STREAM = ("source rank topic health batches gaps restarts", COUNTS, AGES, {"tiers": [TIER]})
PREFIX = "first_block times blocks tokens main_cause last_request_id"
REPORT = ("start end incomplete notes", COUNTS, AGES, {"streams": [STREAM], "prefixes": [PREFIX]})

ENGINE_REQUEST = (
    "request_id source rank topic",
    {
        "hit": "blocks tokens ended_by held_by evicted_seconds",
        "timeline": [
            "time what blocks tokens cause held_by evicted_seconds load_seconds own_blocks inferred"
        ],
        "overlaps": ["request_id blocks tokens source rank time"],
    },
)
EXPLAINED_RECORDING = ("kind request_id incomplete", {"requests": [ENGINE_REQUEST]})

RELATED = (
    "request_id blocks tokens block_fraction token_fraction",
    "position timestamp input_length chat_id turn",
)
EXPLAINED_TRACE = (
    "kind request_id position timestamp blocks input_length output_length",
    "chat_id parent_chat_id turn type notes",
    {"overlaps": [RELATED], "neighbors": [RELATED], "parent": RELATED},
)

TAIL_EVENT = "source rank topic seq ts"
TAIL_LINES = {
    "BlockStored": (
        TAIL_EVENT,
        "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys",
        "group_idx kv_cache_spec_kind kv_cache_spec_sliding_window locality ownership session_id",
        "lookahead_token_ids origin promotion request_id load_seconds",
    ),
    "BlockRemoved": (TAIL_EVENT, "block_hashes medium group_idx locality ownership"),
    "AllBlocksCleared": TAIL_EVENT,
    "Snapshot": "source rank topic seq",
    "Gap": "source rank topic missed reason",
    "Restarted": "source rank topic",
    "Stale": "source rank topic reason",
    "Synced": "source rank topic",
    "Trouble": "source reason",
}


def assert_shape(value, shape, path="$"):
    if isinstance(shape, tuple):
        for part in shape:
            assert_shape(value, part, path)
    elif isinstance(shape, list):
        assert isinstance(value, list) and value, f"{path} has no items to check"
        for item in value:
            assert_shape(item, shape[0], f"{path}[]")
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            assert key in value, f"{path}.{key} is gone"
            assert_shape(value[key], inner, f"{path}.{key}")
    else:
        for key in shape.split():
            assert key in value, f"{path}.{key} is gone"


def test_report_json():
    assert_shape(json.loads(command("report", RECORDING, "--json")), REPORT)


def test_explain_json_of_a_recording():
    found = json.loads(command("explain", RECORDING, "x", "--json"))
    assert_shape(found, EXPLAINED_RECORDING)
    assert found["kind"] == "recording"


def test_explain_json_of_a_trace(tmp_path):
    (tmp_path / "trace").write_text(
        '{"chat_id": 0, "input_length": 16, "hash_ids": [1]}\n'
        '{"chat_id": 1, "parent_chat_id": 0, "input_length": 32, "hash_ids": [1, 2]}\n'
    )
    found = json.loads(command("explain", tmp_path / "trace", 1, "--json"))
    assert_shape(found, EXPLAINED_TRACE)
    assert found["kind"] == "trace"


def test_tail_json(tmp_path):
    # `tail` leaves out the fields that are None, so these events have them all.
    both = dict(block_hashes=[2], medium="GPU", group_idx=0, locality="LOCAL", ownership="engine")
    store = dict(
        parent_block_hash=1,
        token_ids=[7],
        block_size=1,
        lora_id=1,
        lora_name="poet",
        extra_keys=[["salt"]],
        kv_cache_spec_kind="sliding_window",
        kv_cache_spec_sliding_window=4,
        session_id="s",
        lookahead_token_ids=[[8]],
        origin="PROMOTED",
        promotion="LOADED",
        request_id="r",
        load_seconds=0.5,
    )
    events = [
        {"type": "BlockStored", **both, **store},
        {"type": "BlockRemoved", **both},
        {"type": "AllBlocksCleared"},
    ]
    frames = [
        record_frame("start", tokens=True),
        record_frame("batch", payload=msgpack.encode([0.0, events])),
        *map(record_frame, ("snapshot", "gap", "restarted", "stale", "synced", "trouble", "end")),
    ]
    (tmp_path / "r").write_bytes(HEADER + b"".join(frames))
    lines = map(json.loads, command("tail", tmp_path / "r", "--json", "--tokens").splitlines())
    assert_shape({line["type"]: line for line in lines}, TAIL_LINES)


# Parquet and Prometheus

COLUMNS = {
    "time": "TIMESTAMP WITH TIME ZONE",
    "source": "VARCHAR",
    "rank": "BIGINT",
    "topic": "VARCHAR",
    "medium": "VARCHAR",
    "group_idx": "BIGINT",
    "counted": "BOOLEAN",
    "origin": "VARCHAR",
    "cause": "VARCHAR",
    "blocks": "BIGINT",
    "tokens": "BIGINT",
    "first_block": "VARCHAR",
    "request_id": "VARCHAR",
    "lora_name": "VARCHAR",
    "held_by": "VARCHAR",
    "evicted_seconds": "DOUBLE",
    "load_seconds": "DOUBLE",
}

METRICS = {
    "kvevents_blocks_total": ("counter", "source rank topic origin"),
    "kvevents_tokens_total": ("counter", "source rank topic origin"),
    "kvevents_new_blocks_total": ("counter", "source rank topic cause"),
    "kvevents_new_tokens_total": ("counter", "source rank topic cause"),
    "kvevents_eviction_age_seconds_bucket": ("histogram", "source rank topic le"),
    "kvevents_eviction_age_seconds_count": ("histogram", "source rank topic"),
    "kvevents_eviction_age_seconds_sum": ("histogram", "source rank topic"),
    "kvevents_tier_blocks_total": ("counter", "source rank topic medium group origin"),
    "kvevents_tier_tokens_total": ("counter", "source rank topic medium group origin"),
    "kvevents_resident_blocks": ("gauge", "source rank topic medium group"),
    "kvevents_stream_health": ("gauge", "source rank topic state"),
    "kvevents_gaps_total": ("counter", "source rank topic"),
    "kvevents_restarts_total": ("counter", "source rank topic"),
    "kvevents_source_up": ("gauge", "source"),
    "kvevents_forgotten_evictions_total": ("counter", ""),
}
LABEL_VALUES = {
    "origin": "new reused loaded in_place unlabelled",
    "cause": "duplicate other_tier other_server evicted cold",
    "state": "exact partial stale",
}

# Runs a command, and prints one scrape where it would start to serve.
PRINT_ONE_SCRAPE = """
import runpy, sys, prometheus_client

def print_and_exit(port, addr, registry):
    print(prometheus_client.generate_latest(registry).decode())
    sys.exit()

prometheus_client.start_http_server = print_and_exit
runpy.run_module("vllm_kvevents", run_name="__main__")
"""


def test_parquet_columns(tmp_path):
    command("report", RECORDING, "--parquet", tmp_path / "table")
    table = duckdb.read_parquet(str(tmp_path / "table"))
    columns = list(zip(table.columns, map(str, table.types), strict=True))
    assert columns[: len(COLUMNS)] == list(COLUMNS.items())


def test_metrics_and_their_labels():
    words = [sys.executable, "-c", PRINT_ONE_SCRAPE, "export", RECORDING]
    families = list(text_string_to_metric_families(subprocess.check_output(words, text=True)))
    types = {sample.name: family.type for family in families for sample in family.samples}
    samples = [sample for family in families for sample in family.samples]
    for name, (kind, labels) in METRICS.items():
        assert types.get(name) == kind, name
        for sample in samples:
            if sample.name == name:
                assert set(labels.split()) <= set(sample.labels), name
    for label, values in LABEL_VALUES.items():
        assert set(values.split()) <= {sample.labels.get(label) for sample in samples}
