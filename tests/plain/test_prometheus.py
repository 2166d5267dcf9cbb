"""Against the real Prometheus. `make test-prometheus` runs these."""

import contextlib
import json
import random
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from string import Template
from urllib.parse import urlencode, urlsplit

import pytest

from tests import internals
from tests.plain.agents import flat, words
from tests.plain.made_up import (
    COMMAND,
    A,
    B,
    every_cause,
    hostile_updates,
    record,
    served,
)
from tests.plain.prompts import request, stamped
from tests.plain.scraping import eventually, get
from tests.plain.unlimited import UnlimitedCache
from tests.programs import program
from tests.server.helpers import Process
from vllm_kvevents._sandbox.server import free_port
from vllm_kvevents.updates import Gap, Restarted, StreamId, Synced, Trouble

pytestmark = pytest.mark.prometheus
RULES = Path(__file__).parents[2] / "examples" / "alerts.yml"
DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana-dashboard.json"


def promtool(*arguments, **options):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def exported(tmp_path):
    path = record(tmp_path / "r", [*every_cause(), *hostile_updates()])
    with Process([*COMMAND, "export", path, "--port", "0"]) as exporter:
        yield path, exporter.expect("serving").split()[-1]


def test_promtool_accepts_the_metrics(exported):
    promtool("check", "metrics", input=get(exported[1]))


def test_the_example_rules_fire_when_they_should():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).parent / "data" / "alerts_test.yml")


def figures_of_five_apps(minutes, clock_from):
    """The exporter's counters at each minute. From `clock_from` on, "support" has a clock.

    Four apps are chats of random lengths. "search" retrieves passages, so its text always repeats.
    """
    pick = random.Random(0)
    cache, exporter = UnlimitedCache(), internals.exporter(history=500_000)
    systems = {tag: words(tag, tokens=1500) for tag in ("support", "code", "mail", "sql", "search")}
    passages = [words("passage", number, tokens=200) for number in range(40)]
    pasts = defaultdict(list)
    series = defaultdict(list)
    for minute in range(minutes):
        for turn in range(4):
            for tag, system in systems.items():
                question = words("q", tag, minute, turn, tokens=pick.randint(20, 200))
                reply = words("a", tag, minute, turn, tokens=20)
                if tag == "search":
                    pasts[tag] = flat(*pick.sample(passages, 3))
                elif pick.random() < 0.3:
                    pasts[tag] = []
                clock = [minute, turn] if tag == "support" and minute >= clock_from else []
                prompt = flat(system[:1000], clock, system[1000:], pasts[tag], question)
                cache.serve(prompt, reply, tag=tag, model="llama")
                pasts[tag] += question + reply
        for update in cache.updates:
            exporter.apply(update)
        cache.updates.clear()
        for family in exporter.collect():
            for sample in family.samples:
                labels = ",".join(f'{key}="{value}"' for key, value in sample.labels.items())
                if re.search("_(app|prompt)_", sample.name):
                    series[f'{sample.name}{{job="fleet",{labels}}}'].append(str(sample.value))
    return [{"series": name, "values": " ".join(values)} for name, values in series.items()]


def test_a_clock_in_one_app_of_five_alerts_for_that_app_alone(tmp_path):
    alert = {
        "exp_labels": dict(job="fleet", model="llama", tag="support", severity="warning"),
        "exp_annotations": {
            "summary": "support on llama computes text again that earlier requests had. "
            "Run `vllm-kvevents check` on the servers of fleet"
        },
    }
    quiet = [{"eval_time": f"{minute}m", "alertname": "KVAppRepeatsText"} for minute in range(105)]
    firing = [
        {"eval_time": f"{minute}m", "alertname": "KVAppRepeatsText", "exp_alerts": [alert]}
        for minute in range(112, 130)
    ]
    too_small_for_the_fleet = {"eval_time": "129m", "alertname": "KVHitRateFalling"}
    test = {
        "interval": "1m",
        "input_series": figures_of_five_apps(minutes=130, clock_from=90),
        "alert_rule_test": [*quiet, *firing, too_small_for_the_fleet],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


@contextlib.contextmanager
def prometheus_of(url, folder):
    """A Prometheus that scrapes `url`. Yields a function that gives a query's rows."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "kvevents", "static_configs": [{"targets": [urlsplit(url).netloc]}]}
        ],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def rows(expression):
        reply = json.loads(get(f"http://{address}/api/v1/query?{urlencode({'query': expression})}"))
        return [(row["metric"], float(row["value"][1])) for row in reply["data"]["result"]]

    flags = ["--config.file=config.yml", f"--web.listen-address={address}"]
    with Process([program("prometheus"), *flags, "--storage.tsdb.path=data"], cwd=folder):
        yield rows


def test_prometheus_scrapes_the_reports_figures_and_sees_a_stale_stream(cli, exported, tmp_path):
    path, url = exported

    def query(expression, label):
        return {labels[label]: value for labels, value in rows(expression)}

    with prometheus_of(url, tmp_path) as rows:
        causes = cli.json("report", path)["causes"]
        eventually(
            lambda: query("sum by (cause) (kvevents_new_tokens_total)", "cause"),
            {cause: count["tokens"] for cause, count in causes.items()},
        )
        eventually(lambda: query("ALERTS", "alertname"), {"KVEventsStreamStale": 1})
        # The recording rule's names match the exporter's, or it would have no series.
        eventually(lambda: "a" in query("kvevents:recomputed_tokens:ratio_rate10m", "source"), True)


def dashboard_queries():
    """Each query with the labels that it has to give, and its variables set to All."""
    dashboard = json.loads(DASHBOARD.read_text())
    queries = {
        target["expr"]: re.findall(r"{{(\w+)}}", target["legendFormat"])
        for panel in dashboard["panels"]
        for target in panel.get("targets", ())
    }
    values = {"__rate_interval": "1m"}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            queries[selector] = [label]
            values[variable["name"]] = variable["allValue"]
    return {Template(query).substitute(values): labels for query, labels in queries.items()}


def test_every_query_of_the_dashboard_and_of_the_hit_rates_alert_has_data(tmp_path):
    exporter = internals.exporter(["unreachable"])
    exporter.apply(Trouble("unreachable", "connection refused"))
    url = f"http://127.0.0.1:{exporter.serve('127.0.0.1', 0)}/metrics"
    queries = dashboard_queries()
    assert len(queries) > 15
    queries["kvevents:hit_rate:ratio_rate1d"] = ["job"]
    queries["kvevents:app_repeated_share:ratio_rate1d"] = ["job", "model", "tag"]

    def has_data(query):
        found = rows(query)
        if "_app_" in query or ":app_" in query:  # Prometheus drops the empty labels of the rest
            found = [row for row in found if "tag" in row[0]]
        has_labels = all(set(queries[query]) <= set(labels) for labels, _ in found)
        return has_labels and sum(value for _, value in found) > 0  # which NaN is not

    def without_data():
        passing = StreamId("passing")
        for update in (
            *(Restarted(A), Restarted(B), *every_cause(), served(hit=[1], tail=3)),
            request("app", stamped(0), hit=16, model="llama", tag="chat"),
            *(Gap(B, 1, ""), Synced(passing), Gap(passing, 0, "", left=True)),
        ):
            exporter.apply(update)
        return [query for query in queries if not has_data(query)]

    with prometheus_of(url, tmp_path) as rows:
        eventually(without_data, [])
