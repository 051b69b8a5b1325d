import functools
import os
import shutil

import pytest
from hypothesis import settings

import compiled_runner
import extensions
import releases
import webhook
from harness import FAKES, Hop
from sites import Namespace, Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def built_runner(tmp_path_factory):
    return compiled_runner.build(os.environ.get("RUNNER_PYTHON"), tmp_path_factory.mktemp("runner"))


@pytest.fixture
def hop(tmp_path, built_runner):
    harness = Hop(tmp_path)
    (harness.home / "runners").mkdir(parents=True)
    shutil.copy(built_runner, harness.home / "runners")
    yield harness
    harness.end_everything()


@pytest.fixture
def hook():
    with webhook.serve() as server:
        yield server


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
def awkward_cluster():
    """Slurm 24.11, with the habits that `servers/awkward.py` lists."""
    import servers

    with servers.start(is_awkward=True) as started:
        yield started


@pytest.fixture
def awkward_site(hop, awkward_cluster):
    configured = Site(hop, awkward_cluster)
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


@pytest.fixture(scope="session")
def extended(tmp_path_factory):
    """Return the folder of a copy of gpuhop that has the named extension."""
    return functools.cache(lambda name: extensions.install(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def toyq(hop, extended):
    """Switch `hop` to a gpuhop that knows toyq, and return a function that makes the target."""
    releases.switch(hop, extended("toyq"))
    (hop.folder / "bin/toyq").symlink_to(FAKES.parent / "toyq.py")
    hop.gpus(2)
    python = {"python": os.environ["RUNNER_PYTHON"]} if "RUNNER_PYTHON" in os.environ else {}
    return lambda **settings: hop.target("there", kind="toyq", root=str(hop.folder / "root"), **python, **settings)


@pytest.fixture
def toycloud(hop, extended, tmp_path):
    """Switch `hop` to a gpuhop that knows toycloud. A test fails if it leaves a machine billing."""
    import fake_toycloud

    releases.switch(hop, extended("toycloud"))
    with fake_toycloud.start(tmp_path) as service:
        hop.target("there", kind="toycloud", api_url=service.url)
        yield service
        assert service.machines == {}
