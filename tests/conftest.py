import os
import zlib

import pytest
from hypothesis import settings

import releases
from harness import Hop
from sites import Namespace, Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def hop(tmp_path):
    harness = Hop(tmp_path)
    yield harness
    harness.end_everything()


@pytest.fixture(scope="session", params=releases.COMMITS)
def release(request, tmp_path_factory):
    return releases.install(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(hop, release):
    """`hop`, as it was before the user upgraded."""
    return releases.client(hop, release)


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


@pytest.fixture(scope="session")
def kubernetes():
    """One real Kubernetes, shared by all workers."""
    import kube

    with kube.shared() as started:
        yield started


@pytest.fixture
def pods(hop, kubernetes):
    """`hop`, with a namespace of its own."""
    with kubernetes.namespace() as namespace:
        yield Namespace(hop, kubernetes, namespace)


@pytest.fixture
def runpod(hop, tmp_path):
    """The fake. A test fails if it breaks the spec, touches the account's keys or leaves a pod billing."""
    import fake_runpod

    with fake_runpod.start(tmp_path) as service:
        hop.env["RUNPOD_API_KEY"] = service.key
        service.target = lambda **settings: hop.target("there", kind="runpod", api_url=service.url, **settings)
        yield service
        assert (service.violations, service.ssh_key_puts, service.billing()) == ([], [], [])


@pytest.fixture
def modal(hop, tmp_path):
    """The real SDK's fake server."""
    import fake_modal

    with fake_modal.start(tmp_path) as service:
        hop.env.update(service.env)
        hop.target("there", kind="modal")
        yield service
        assert (service.violations, service.running()) == ([], [])


def pytest_collection_modifyitems(items):
    """On another Python, a fixed fifth of the tests meets most of the runner's code. ALL=1 runs every one."""
    if os.environ.get("RUNNER_PYTHON") and not os.environ.get("ALL"):
        items[:] = [item for item in items if zlib.crc32(item.name.encode()) % 5 == 0]
