import itertools
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from html.parser import HTMLParser

import duckdb
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests import internals
from tests.plain.made_up import (
    HOSTILE,
    A,
    B,
    admission_of,
    batch,
    ended,
    every_cause,
    hostile_updates,
    new,
    record,
    served,
)
from tests.plain.prompts import request, stamped
from vllm_kvevents.updates import StreamId, Synced


@pytest.fixture
def recording(tmp_path):
    return record(tmp_path / "r.kvev", every_cause())


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def drawn(path):
    """The tokens of each origin and reason in a page's bars."""
    sums = Counter()
    for label, tokens in re.findall(r"<title>[\d:]+ (.+?): ([\d,]+)</title>", path.read_text()):
        sums[label] += int(tokens.replace(",", ""))
    return sums


def test_the_chart_adds_up_to_the_totals(cli, recording, tmp_path):
    report = cli.json("report", recording, "--no-diagnosis", "--html", tmp_path / "page")
    labels = "cached but not hit, in another tier, on another server, evicted, not seen before"
    bars = drawn(tmp_path / "page")
    for label, count in zip(labels.split(", "), report["causes"].values(), strict=True):
        assert bars[label] == count["tokens"] > 0


def hit_rates_drawn(path):
    """The hit tokens and the prompt tokens at each point of a page's line."""
    points = re.findall(r"%, (\d+) of (\d+) prompt tokens</title>", path.read_text())
    return [(int(hit_tokens), int(tokens)) for hit_tokens, tokens in points]


def test_the_page_leads_with_the_hit_rate_over_time(cli, tmp_path):
    updates = [
        request("first", stamped(0), at=0),
        request("hit", stamped(0), hit=176, at=60),
        request("miss", stamped(1), at=120),
        request("decode half", stamped(1), on=B, at=120, label="PROMOTED/LOADED", decodes=True),
    ]
    path = record(tmp_path / "r", [Synced(A), Synced(B), *updates])
    assert "over time" not in cli.text("report", path, "--html", tmp_path / "page")
    assert hit_rates_drawn(tmp_path / "page") == [(0, 200), (176, 200), (0, 200)]
    assert re.findall("<h2>(.*?)</h2>", (tmp_path / "page").read_text())[0] == "Hit rate over time"


@pytest.mark.parametrize(("times", "expected"), [(True, [(0, 40), (32, 40)]), (False, [])])
def test_a_log_has_a_hit_rate_over_time_only_if_it_has_times(cli, save, tmp_path, times, expected):
    rows = [{"prompt": [*range(40)], "timestamp": 1_800_000_000 + at} for at in (0, 60)]
    log = save(rows if times else [{"prompt": row["prompt"]} for row in rows])
    cli.run("report", log, "--block-size", 16, "--html", tmp_path / "page")
    assert hit_rates_drawn(tmp_path / "page") == expected
    assert ("Hit rate over time" in Page(tmp_path / "page").texts) == times


def test_waste_from_a_timestamp_is_shown_as_that(cli, tmp_path):
    stamps = [request(f"r{at}", stamped(at), at=at) for at in range(4)]
    others = [
        request("reply", [*range(96)], generated=32, at=5),
        request("b", stamped(0), on=B, at=6),
    ]
    path = record(tmp_path / "r", [Synced(A), Synced(B), *stamps, *others], tokens=True)
    text = cli.text("report", path, "--html", tmp_path / "page")
    headline = (
        "Of 1,056 computed tokens, 54.5% were after a prompt change, 24.2% new content and "
        "18.2% on another server."
    )
    page = Page(tmp_path / "page").texts
    assert headline in text
    assert headline in page
    reasons = {"after a prompt change": 576, "new content": 256, "on another server": 192}
    reasons["generated"] = 32
    assert drawn(tmp_path / "page") == {"new": 1056, **reasons}
    for label, tokens in reasons.items():
        assert re.search(rf"\n  {label} +{tokens} ", text)
        assert page[page.index(label) + 1] == str(tokens)


def test_every_cause_and_kind_has_its_words(cli, recording):
    report = cli.json("report", recording)
    assert {*report["causes"], *report["diagnosis"]["cold"]} == {
        *internals.REASONS_WITH_WORDS,
        "cold",
    }


def test_parquet_counts_a_hybrid_models_tokens_once(cli, tmp_path):
    stores = new(1, 2, admission=admission_of([1, 2])), new(1, 2, group_idx=1)
    hybrid = batch(*stores, ended("r", 8)), served(hit=[1], tail=1)
    cli.run("report", record(tmp_path / "r", [Synced(A), *hybrid]), "--parquet", tmp_path / "t")
    table = duckdb.read_parquet(str(tmp_path / "t"))
    sums = table.aggregate("counted, origin, sum(tokens)").order("1, 2").fetchall()
    assert sums == [(False, "new", 8), (True, "new", 8), (True, "reused", 4)]


def test_hostile_text_stays_text_everywhere(cli, tmp_path):
    path = record(tmp_path / "<b>", hostile_updates())
    files = ("--html", tmp_path / "page", "--parquet", tmp_path / "table")
    for words in (
        ("report", path, *files),
        ("report", path, "--json"),
        ("top", path),
        ("tail", path),
        ("explain", path, HOSTILE),
        ("explain", path, HOSTILE, "--json"),
    ):
        output = "".join(cli.run(*words))
        assert "[red]" in output
        assert output.replace("\n", "").isprintable()
        assert "NaN" not in output
    page = Page(tmp_path / "page")
    assert not page.tags & {"img", "script", "b", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert repr(HOSTILE)[1:-1] in page.texts
    ids = duckdb.read_parquet(str(tmp_path / "table")).select("request_id").fetchall()
    assert ids[0] == (HOSTILE,)


def test_metrics_name_no_request_and_keep_lookalike_streams_apart():
    exporter = internals.exporter(["never heard"])
    alike = [Synced(StreamId("a", 0, topic)) for topic in ("\x1b", "\\x1b")]
    for update in (*hostile_updates(), *every_cause("secret"), *alike):
        exporter.apply(update)
    text = generate_latest(exporter).decode()
    series = [
        (sample.name, *sample.labels.items())
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    ]
    assert len(set(series)) == len(series)
    assert "secret" not in text
    assert text.replace("\n", "").isprintable()
    assert 'kvevents_source_up{source="never heard"} 0.0' in text
    assert 'kvevents_eviction_age_seconds_sum{rank="0",source="a",topic=""} 120.0' in text


def test_rates_cover_the_last_seconds():
    updates = [
        batch(*served(second).batch.events * (1 if second < 15 else 3)) for second in range(30)
    ]
    found = internals.last_rates(updates)
    assert (found["new"], found["duplicate"]) == (12, 8)


def test_an_empty_recording_makes_every_output(cli, tmp_path):
    files = ("--html", tmp_path / "page", "--parquet", tmp_path / "table")
    assert "No events" in cli.text("report", record(tmp_path / "r", []), *files)
    assert duckdb.read_parquet(str(tmp_path / "table")).fetchall() == []


def test_every_reader_says_that_a_recording_was_cut(cli, recording):
    recording.write_bytes(recording.read_bytes()[:-3])
    for words in (["report"], ["top"], ["tail"], ["explain", "x"]):
        assert "no end mark" in "".join(cli.run(words[0], recording, *words[1:]))


def test_a_failed_report_leaves_every_file_as_it_was(cli, recording, tmp_path):
    before, page = recording.read_bytes(), tmp_path / "page"
    page.write_text("mine")
    assert "is a recording" in cli.error("report", recording, "--html", recording)
    assert "same file" in cli.error("report", recording, "--html", page, "--parquet", page)
    assert "No such file" in cli.error("report", tmp_path / "none", "--html", page)
    assert "no/t: No such" in cli.error("report", recording, "--parquet", tmp_path / "no/t")
    assert "not a regular file" in cli.error("report", recording, "--html", tmp_path)
    assert (recording.read_bytes(), page.read_text()) == (before, "mine")
    assert set(tmp_path.iterdir()) == {recording, page}


def test_a_recording_is_a_source_on_its_own(cli, recording, tmp_path):
    assert len(cli.text("tail", recording, "--origin", "new").splitlines()) == 4
    assert "without --tokens" in cli.error("tail", recording, "--json", "--tokens")
    assert "no other source" in cli.error("top", recording, f"ipc://{tmp_path}/none")
    assert "is no file" in cli.error("export", tmp_path / "none.kvev")


def test_a_busy_port_is_named(cli, recording):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"listen on 127.0.0.1:{port}" in cli.error("export", recording, "--port", port)


@pytest.mark.parametrize(
    ("module", "extra"), [("rich", "top"), ("prometheus_client", "export"), ("pyarrow", "parquet")]
)
def test_a_missing_extra_is_named(cli, recording, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    words = ("report", "--parquet", f"{recording}.t") if extra == "parquet" else (extra,)
    assert f"`{extra}` extra" in cli.error(*words, recording)
    assert "recomputed" in cli.text("report", recording)


def test_only_a_long_run_shows_progress_on_standard_error(cli, tmp_path, monkeypatch):
    path = record(tmp_path / "r", [Synced(A)])
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert cli.run("report", path, "--json").err == ""
    monkeypatch.setattr(time, "monotonic", itertools.count(step=60).__next__)
    output = cli.run("report", path, "--json")
    assert output.err.startswith("reading: ")
    assert output.out.startswith("{")


def test_the_plain_install_reports_and_explains(recording, tmp_path):
    script = (
        "import sys; sys.modules.update(rich=None, prometheus_client=None, pyarrow=None);"
        "from vllm_kvevents._cli.main import main; sys.exit(main())"
    )
    for words in (("report", recording, "--html", tmp_path / "page"), ("explain", recording, "x")):
        assert b"evicted" in subprocess.check_output([sys.executable, "-c", script, *words])


def test_a_name_that_the_locale_lacks_is_escaped(save):
    log = save([{"prompt": [1, 2, 3], "session_id": "Grüße"}])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "vllm_kvevents", "report", log, "--by", "session"],
        env=os.environ | ascii_only,
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"Gr\xfc\xdfe" in done.stdout
