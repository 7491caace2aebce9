import gc
import logging
import re
import signal
from contextlib import ExitStack

import pytest
import torch
from hypothesis import settings
from transformers import AutoModelForCausalLM

from stbon_engine import Engine, LoadingOptions, shared_engine
from tests.models import SMALL_MODEL, tiny_model, tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def engine():
    return shared_engine(SMALL_MODEL, LoadingOptions(dtype="float32"))


@pytest.fixture(scope="session")
def reference():
    """The small model in plain transformers."""
    return AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def make_engine():
    """Builds engines on a tiny model, and closes them afterwards."""
    with ExitStack() as stack:
        yield lambda model=None, **options: stack.enter_context(
            Engine(model=model or tiny_model(), tokenizer=tokenizer(), **options)
        )


@pytest.fixture(scope="module")
def quick_closes():
    """Closing an engine collects garbage. Walking every import is most of a tiny model's test."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts background jobs with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def warned():
    """A fallback or retry logs a warning, and fails any test that does not expect it.

    `warned(pattern)` expects those that match, and counts them.
    """
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())

    def expect(pattern):
        before = len(messages)
        messages[:] = [text for text in messages if not re.search(pattern, text, re.DOTALL)]
        return before - len(messages)

    logging.getLogger("stbon").addHandler(handler)
    yield expect
    logging.getLogger("stbon").removeHandler(handler)
    assert not messages, "Unexpected warnings"
