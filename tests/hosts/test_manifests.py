"""The manifests, against a real API server on loopback. `make test-manifests` runs this.

No pod runs: there is no kubelet, so nothing here shows that the images or the policy work.
"""

import json
import secrets
import subprocess
from pathlib import Path

import pytest

from tests.plain.scraping import eventually
from tests.programs import program
from tests.server.helpers import Process
from vllm_kvevents._cli.main import _build_parser
from vllm_kvevents._cli.sources import parse_sources
from vllm_kvevents._sandbox.server import free_port

pytestmark = pytest.mark.by_hand
FOLDER = Path(__file__).parents[2] / "deploy" / "kubernetes"


@pytest.fixture
def kubectl(use, tmp_path):
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
    ]
    use(Process([program("etcd"), *etcd], cwd=tmp_path))
    token = secrets.token_hex()
    (tmp_path / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", "key"], cwd=tmp_path, check=True)
    port = free_port()
    flags = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # any other refuses a loopback address
        f"--secure-port={port}",
        "--cert-dir=.",
        "--token-auth-file=tokens",
        "--service-account-issuer=test",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    use(Process([program("kube-apiserver"), *flags], cwd=tmp_path))
    client = [
        program("kubectl"),
        "--kubeconfig=/dev/null",
        f"--cache-dir={tmp_path}",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={tmp_path}/apiserver.crt",
        f"--token={token}",
    ]

    def run(*words, text=None):
        return subprocess.run([*client, *words], input=text, capture_output=True, text=True)

    eventually(lambda: run("get", "--raw=/readyz").stdout, "ok")
    return run


def test_the_api_server_accepts_the_manifests(kubectl):
    built = subprocess.check_output([program("kustomize"), "build", FOLDER], text=True)
    apply = ("apply", "--validate=strict", "--warnings-as-errors", "--output=json", "--filename=-")
    applied = kubectl(*apply, text=built)
    assert applied.returncode == 0, applied.stderr
    misspelt = kubectl(*apply, text=built.replace("livenessProbe", "livelinessProbe"))
    assert "livelinessProbe" in misspelt.stderr
    assert misspelt.returncode != 0

    objects = json.loads(applied.stdout)["items"]
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
    containers = {each["name"]: each for pod in pods for each in pod["containers"]}
    assert set(containers) == {"vllm", "relay", "exporter", "recorder"}
    assert json.loads(containers["vllm"]["args"][-1])["enable_kv_cache_events"]
    for name in ("relay", "exporter", "recorder"):
        assert parse_sources(
            _build_parser(["relay", "export", "record"]).parse_args(containers[name]["args"])
        )
