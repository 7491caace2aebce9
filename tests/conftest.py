import pytest
from hypothesis import settings

from stbon_engine import LoadingOptions, shared_engine
from tests.models import SMALL_MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def engine():
    return shared_engine(SMALL_MODEL, LoadingOptions(dtype="float32"))
