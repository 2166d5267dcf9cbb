import signal
from typing import NamedTuple

import pytest

from tests.patch.trees import copy_sources
from vllm_kvevents._cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def root(tmp_path):
    return copy_sources(tmp_path / "checkout")


@pytest.fixture
def patch(root, capsys):
    """Runs `vllm-kvevents patch ACTION` on `root`."""

    def run(action, root=root):
        return Result(main(["patch", action, "--vllm-root", str(root)]), *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
