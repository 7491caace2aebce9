import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from stbon_engine import Engine, LoadingOptions, ModelLoadError, OptionError, devices, shared_engine
from stbon_engine.devices import choose_dtype
from stbon_engine.memory import can_measure, peak_memory
from stbon_engine.model import fusion
from tests import oracle
from tests.models import SMALL_MODEL, tiny_model, tokenizer


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(ModelLoadError, match="no-such-model"):
        Engine(tmp_path / "no-such-model")


def test_a_half_downloaded_model_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    with pytest.raises(ModelLoadError, match="SafetensorError"):
        Engine(folder)


def test_missing_weights_are_not_filled_with_noise(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(ModelLoadError, match=r"lacks 1 .*lm_head\.weight"):
        Engine(folder)


@pytest.mark.parametrize(
    ("kind", "architecture", "message"),
    [("t5", "T5Model", "encoder-decoder"), ("bert", "BertForMaskedLM", "is an encoder")],
)
def test_a_model_that_cannot_write_is_refused(tmp_path, kind, architecture, message):
    AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=message):
        Engine(tmp_path)


@pytest.mark.parametrize("named_in_config", [False, True])
def test_pickle_weights_load_only_when_asked_for(folder, named_in_config):
    name = "adapter_model.bin" if named_in_config else "pytorch_model.bin"
    torch.save(load_file(folder / "model.safetensors"), folder / name)
    (folder / "model.safetensors").unlink()
    if named_in_config:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    with pytest.raises(ModelLoadError, match="safetensors"):
        Engine(folder)
    with Engine(folder, allow_pickle=True) as engine:
        assert len(engine.generate("Hi", max_tokens=2).token_ids) == 2


def test_remote_code_does_not_run_unasked(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelLoadError, match="trust_remote_code"):
        Engine(folder)
    assert not (folder / "ran").exists()


def test_a_cached_model_loads_offline(engine, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with Engine(SMALL_MODEL) as offline:
        assert offline.generate("Hi", max_tokens=2).text
    with pytest.raises(ModelLoadError, match="HuggingFaceTB/not-cached"):
        Engine("HuggingFaceTB/not-cached")


GATED = """
import traceback
from stbon_engine import Engine, ModelLoadError
from stbon_engine.strategies.reward_model import RewardModel
for load in (Engine, RewardModel):
    try:
        load("someone/closed", token="hf_secret\\n")  # As read from a file.
    except ModelLoadError as error:
        print(repr(error))
        traceback.print_exception(error.__cause__)
"""


def test_a_gated_model_is_named_and_the_token_is_not(tmp_path):
    credentials = set()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            credentials.add(self.headers["Authorization"])
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env = os.environ | settings | {"HF_HUB_OFFLINE": "0"}
        run = subprocess.run([sys.executable, "-c", GATED], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert "hf_secret" not in run.stdout + run.stderr
    named = ["someone/closed" in line and "gated" in line for line in run.stdout.splitlines()]
    assert (named, credentials) == ([True, True], {"Bearer hf_secret"}), run.stderr


def test_bad_loading_options_are_named(tiny_folder):
    for options, message in [
        ({"device": "gpu"}, "device='gpu'"),
        ({"dtype": "int4"}, "dtype='int4'"),
        ({"token": "hf_two\nlines"}, "^token: .*not a hub token"),
        ({"best_of": 3}, "unknown option 'best_of'"),
        ({"quantize": "int8", "runner": "portable"}, "needs the fast runner"),
    ]:
        with pytest.raises(OptionError, match=message):
            Engine(tiny_folder, **options)


def test_torch_dtypes_and_devices_are_accepted(tiny_folder):
    with Engine(tiny_folder, dtype=torch.bfloat16, device=torch.device("cpu")) as engine:
        assert engine.runner.decoder.dtype == torch.bfloat16


def test_float32_weights_are_not_rounded_unasked():
    assert choose_dtype("auto", torch.float32, torch.device("cpu")) == torch.float32


@pytest.mark.parametrize("options", [{}, {"runner": "portable"}, {"quantize": "int8"}])
def test_a_handed_in_model_is_left_as_it_was(make_engine, options):
    model, tokens = tiny_model("gpt2"), [5, 6, 7]
    before, weights = oracle.greedy(model, tokens, 6), tiny_model("gpt2").state_dict()
    model.train()
    engine = make_engine(model, **options)
    first, second = (engine.generate("Hi", seed=0, max_tokens=6) for _ in range(2))
    assert first.text == second.text
    assert model.training and model.config._attn_implementation == "eager"
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert oracle.greedy(model.eval(), tokens, 6) == before
    model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.backward()
    with pytest.raises(OptionError, match="Move or cast it"):
        make_engine(model, dtype="bfloat16")


def test_a_failed_probe_reloads_the_model_for_the_portable_runner(tiny_folder, monkeypatch, warned):
    monkeypatch.setattr(fusion.GatedMLP, "forward", lambda self, x: x)
    monkeypatch.setattr("stbon_engine.model.equivalence._agree", lambda *_: True)
    with Engine(tiny_folder) as engine:
        result = engine.generate("Hi", temperature=0, max_tokens=6)
        assert (engine.runner_name, warned("off by.*portable")) == ("portable", 1)
    assert result.token_ids == oracle.greedy(tiny_model(), result.prompt_token_ids, 6)


def test_a_model_spread_over_devices_takes_the_portable_runner(tiny_folder, warned):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "cpu"}
    with Engine(tiny_folder, device_map=places) as engine:
        result = engine.generate("Hi", best_of=3, window=2, max_tokens=8, seed=0)
        assert (engine.runner_name, warned("several devices")) == ("portable", 1)
    oracle.assert_is_st_bon(tiny_model(), result, max_tokens=8, window=2)
    with Engine(tiny_folder, device_map="auto") as engine:
        assert engine.runner_name == "fast"


def test_equal_options_share_one_engine(tiny_folder):
    first = shared_engine(tiny_folder, LoadingOptions())
    assert shared_engine(tiny_folder, LoadingOptions(dtype="auto")) is first
    assert shared_engine(tiny_folder, LoadingOptions(runner="portable")) is not first
    first.close()
    assert not shared_engine(tiny_folder, LoadingOptions()).closed


@pytest.mark.skipif(not can_measure(torch.device("cpu")), reason="needs Linux and glibc")
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_weights_are_held_once(dtype):
    def resident():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    def load():
        return Engine(SMALL_MODEL, tokenizer=tokenizer(), dtype=dtype, device="cpu")

    load().close()  # The first load also brings in libraries' code.
    before = resident()
    with load() as engine:
        # The tied embedding alone is a fifth of this model.
        assert 0.7 < (resident() - before) / engine.weight_bytes < 1.15


@pytest.mark.skipif(not can_measure(torch.device("cpu")), reason="needs Linux and glibc")
def test_peak_memory_sees_a_passing_allocation():
    with peak_memory(torch.device("cpu")) as peak:
        torch.ones(25_000_000)
    assert peak.bytes == pytest.approx(100e6, rel=0.1)


def test_a_containers_memory_limit_bounds_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")
    assert devices.free_bytes(torch.device("cpu")) == pytest.approx(10**8, rel=0.2)
    limit.write_text("max\n")
    assert devices.free_bytes(torch.device("cpu")) > 2 * 10**8


@pytest.mark.skipif(not can_measure(torch.device("cpu")), reason="needs Linux and glibc")
def test_one_calls_cache_does_not_hide_the_next_calls_peak(make_engine):
    wide = {"head_dim": 2048, "num_key_value_heads": 4}
    engine = make_engine(tiny_model(**wide), prefix_cache_bytes=0)
    engine.generate(" a" * 600, raw=True, best_of=1, max_tokens=1)
    with peak_memory(engine.device) as peak:
        engine.generate(" a" * 500, raw=True, best_of=1, max_tokens=1)
    assert peak.bytes > engine.runner.cache.bytes_for(500) - 2**26
