import pytest

from tests.harness.series import copy_with_series


@pytest.fixture(scope="session")
def vllm_with_series(tmp_path_factory):
    """A folder whose `vllm` has the series. `tests.harness.series.environment` runs it."""
    return copy_with_series(tmp_path_factory.mktemp("series"))
