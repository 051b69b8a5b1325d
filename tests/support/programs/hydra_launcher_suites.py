"""Hydra's three suites for launchers, with gpuhop's."""

import pytest
from hydra.test_utils import launcher_common_tests as hydra_tests


@pytest.mark.parametrize(("launcher_name", "overrides"), [("gpuhop", [])])
class TestLauncher(hydra_tests.LauncherTestSuite):
    pass


@pytest.mark.parametrize(("launcher_name", "overrides"), [("gpuhop", ["hydra.sweeper.max_batch_size=2"])])
class TestBatches(hydra_tests.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=gpuhop"])])
class TestIntegration(hydra_tests.IntegrationTestSuite):
    pass
