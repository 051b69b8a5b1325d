import pytest
from harness import Hop
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def hop(tmp_path):
    harness = Hop(tmp_path)
    yield harness
    harness.end_everything()
