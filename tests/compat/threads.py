"""hmmlearn runs k-means in every fit, and on small data its threads cost more than they save."""

import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module")
def one_thread():
    with threadpool_limits(1):
        yield
