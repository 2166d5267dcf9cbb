"""For tests that read from servers of their own."""

import contextlib
import time
import urllib.request
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url):
    with _direct.open(url, timeout=30) as response:
        return response.read().decode()


def sums(url, name, label):
    """A metric's sums by `label`, where they are not zero."""
    found = Counter()
    for family in text_string_to_metric_families(get(url)):
        for sample in family.samples:
            if sample.name == name:
                found[sample.labels[label]] += sample.value
    return +found


def eventually(look, expected, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if look() == expected:
                return
        time.sleep(0.05)
    found = look()
    assert found == expected, found


def app_figures(exporter, name):
    """The counter `kvevents_app_NAME_tokens_total` of an exporter, by model and tag."""
    return {
        (sample.labels["model"], sample.labels["tag"]): sample.value
        for family in exporter.collect()
        for sample in family.samples
        if sample.name == f"kvevents_app_{name}_tokens_total"
    }
