import pytest
from hypothesis import settings

from harness import Hop
from sites import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def hop(tmp_path):
    harness = Hop(tmp_path)
    yield harness
    harness.end_everything()


@pytest.fixture(scope="session")
def cluster():
    """Real servers, a set for each worker. A server that does not start fails the test."""
    import servers

    with servers.start() as started:
        yield started


@pytest.fixture
def site(hop, cluster):
    """`hop`, with targets on the test cluster."""
    configured = Site(hop, cluster)
    yield configured
    configured.clean_up()
