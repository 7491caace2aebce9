import pytest

from tests.adapters.engines import ScriptedEngine, WatchedEngine


@pytest.fixture
def watched(engine):
    """The small model's engine, with a record of its requests."""
    return WatchedEngine(engine)


@pytest.fixture
def scripted():
    """Makes engines whose model says the given scripts, one a request."""
    made = []

    def make(*scripts, **settings):
        made.append(ScriptedEngine(*scripts, **settings))
        return made[-1]

    yield make
    for scripted_engine in made:
        scripted_engine.close()
