import pytest

from tests.accounting import one_child


@pytest.fixture(autouse=True)
def _plans_share_one_child():
    with one_child.using():
        yield
