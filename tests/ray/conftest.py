from pathlib import Path

import pytest

from stbon_engine import Engine
from stbon_integrations.ray import private_cluster
from tests.models import tiny_model, tokenizer

LOADING = {"dtype": "float32", "device": "cpu", "cache_bytes": 2**28}


@pytest.fixture(scope="package")
def cluster():
    home = Path.home()
    with private_cluster(cpus=3, gpus=0):
        yield home


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def local(folder):
    with Engine(folder, **LOADING) as engine:
        yield engine
