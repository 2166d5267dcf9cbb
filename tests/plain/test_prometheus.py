"""Against the real Prometheus. `make test-prometheus` runs these."""

import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

from tests.plain.made_up import COMMAND, every_cause, hostile_updates, record
from tests.plain.scraping import eventually, get
from tests.server.helpers import Process
from vllm_kvevents._sandbox.server import free_port

pytestmark = pytest.mark.prometheus
RULES = Path(__file__).parents[2] / "examples" / "alerts.yml"


def program(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH")


def promtool(*words, **options):
    command = [program("promtool"), *words]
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


def test_prometheus_scrapes_the_reports_figures_and_sees_a_stale_stream(cli, exported, tmp_path):
    path, url = exported
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "kvevents", "static_configs": [{"targets": [urlsplit(url).netloc]}]}
        ],
    }
    (tmp_path / "config.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression, label):
        reply = json.loads(get(f"http://{address}/api/v1/query?{urlencode({'query': expression})}"))
        return {row["metric"][label]: float(row["value"][1]) for row in reply["data"]["result"]}

    flags = ["--config.file=config.yml", f"--web.listen-address={address}"]
    with Process([program("prometheus"), *flags, "--storage.tsdb.path=data"], cwd=tmp_path):
        causes = cli.json("report", path)["causes"]
        eventually(
            lambda: query("sum by (cause) (kvevents_new_tokens_total)", "cause"),
            {cause: count["tokens"] for cause, count in causes.items()},
        )
        eventually(lambda: query("ALERTS", "alertname"), {"KVEventsStreamStale": 1})
        # The recording rule's names match the exporter's, or it would have no series.
        eventually(lambda: "a" in query("kvevents:recomputed_tokens:ratio_rate10m", "source"), True)
