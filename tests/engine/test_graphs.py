"""The CUDA path. Without a GPU, the same static step runs under Triton's interpreter."""

import json
import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.engine.trees import VOCABULARY, build, check_random_trees
from tests.models import FAST_FAMILIES, tiny_model

pytest.importorskip("triton")

from stbon_engine.model.decoder import Decoder
from stbon_engine.runners.capture import GraphCapture
from stbon_engine.runners.graphed import GraphedRunner
from stbon_engine.runners.static_step import StaticStep
from stbon_engine.sampling.features import chain_of_embedding

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# A CPU-only build of torch cannot index even a fake CUDA tensor.
FAKE_DEVICE = "cuda" if torch.backends.cuda.is_built() else "cpu"


def capture():
    return GraphCapture() if ON_GPU else lambda step: step


def graphed(model, capture, *, compiled=False):
    eager = build(model, device=DEVICE, runner="fast", cuda_graphs=False)
    return GraphedRunner(eager, capture, compiled=compiled)


def two_layers(family, **changes):
    if not ON_GPU and family != "gemma3":
        changes["num_hidden_layers"] = 2
    return tiny_model(family, vocab_size=VOCABULARY, **changes)


@pytest.mark.parametrize("family", FAST_FAMILIES if ON_GPU else ["gemma2"])
def test_the_padded_step_matches_transformers(family):
    model = two_layers(family)
    runner = build(model, device=DEVICE, compile=False) if ON_GPU else graphed(model, capture())
    # The first use of a shape returns the eager step's result, so go through them all twice.
    for _ in range(2):
        check_random_trees(model, runner, steps=4, prompt_lengths=(9, 70))
    if family in ("mixtral", "qwen3-moe"):
        assert not isinstance(runner, GraphedRunner)  # Float32 experts are routed on the host.
    else:
        assert runner.failure is None
        assert len(runner.graphs) >= 3


def test_head_sizes_and_groups_need_not_be_powers_of_two():
    model = two_layers("qwen2", head_dim=24, num_attention_heads=3, num_key_value_heads=1)
    runner = graphed(model, capture())
    check_random_trees(model, runner, steps=3, prompt_lengths=(30, 30))
    assert runner.failure is None


def test_attention_compiles_for_each_generation_and_stays_in_registers():
    """The interpreter accepts code that the compiler refuses, and knows no hardware limits."""
    command = [sys.executable, "-m", "tests.engine.compile_kernels"]
    environment, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[2]
    usage = json.loads(subprocess.check_output(command, env=environment, cwd=root))
    assert len(usage) >= 12
    for case, use in usage.items():
        assert use["spilled"] < 1024, case
        assert use["shared"] <= (64 if case.startswith("75") else 99) * 1024, case


def broken_capture(step):
    raise RuntimeError("operation not permitted when stream is capturing")


def wrong_capture(step):
    return lambda: step().roll(1, dims=1)


@pytest.mark.parametrize(
    ("bad_capture", "reason"), [(broken_capture, "not permitted"), (wrong_capture, "is off by")]
)
def test_a_bad_graph_is_logged_and_steps_go_on_eagerly(bad_capture, reason, caplog):
    model = two_layers("llama")
    runner = graphed(model, bad_capture)
    with caplog.at_level(logging.WARNING, "stbon"):
        check_random_trees(model, runner)
    assert reason in runner.failure
    assert [reason in record.message for record in caplog.records] == [True]
    assert not runner.graphs


@pytest.mark.parametrize("family", ["llama", "llama-dynamic-rope", "qwen3", "gemma3", "gpt2"])
@torch.inference_mode()
def test_the_step_traces_whole(family):
    """A host sync or a shape that depends on data would break the trace."""
    decoder = build(two_layers(family), owned=False, runner="fast").decoder
    step = StaticStep(decoder, 4, None)
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return lambda *_: [torch.zeros(4, decoder.width)] * len(graph.graph.output_node().args[0])

    torch.compiler.reset()
    torch.compile(step.run, fullgraph=True, dynamic=False, backend=record)()
    (graph,) = graphs
    calls = [str(node.target) for node in graph.graph.nodes]
    assert sum("stbon.attend" in call for call in calls) == len(decoder.layers)
    assert not {"item", "nonzero", "tolist"} & set(calls)


@torch.no_grad()
def test_the_step_and_its_scoring_run_on_fake_tensors(monkeypatch):
    """A fake tensor has no data, so reading one on the host raises."""
    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    real = build(two_layers("qwen3"), owned=False, runner="fast").decoder
    with FakeTensorMode(allow_non_fake_inputs=True):
        decoder = faked(real)
        step = StaticStep(decoder, 16, decoder.new_hidden(4))
        logits = decoder.logits(step.run())
        features = chain_of_embedding(step.hidden.float())
        with pytest.raises(RuntimeError):
            logits.nonzero()
    assert (logits.shape, logits.device.type) == ((16, VOCABULARY), FAKE_DEVICE)
    assert (features.shape, features.device.type) == ((4,), FAKE_DEVICE)


def faked(decoder: Decoder):
    def fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=FAKE_DEVICE)

    for module in (*decoder._body.modules(), *decoder._head.modules()):
        for tensors in (module._parameters, module._buffers, vars(module)):
            tensors.update({name: fake(t) for name, t in tensors.items() if torch.is_tensor(t)})
    for spec in decoder.specs:
        spec.index_tensor = fake(spec.index_tensor)
    decoder.device = torch.device(FAKE_DEVICE)
    return decoder


@pytest.mark.parametrize("family", ["llama", "gemma3"] if ON_GPU else ["llama"])
def test_compiled_layers_match_transformers(family, caplog, monkeypatch):
    if not ON_GPU:  # Tracing is what can go wrong here, and it needs no C++ compiler.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    model = two_layers(family)
    runner = graphed(model, capture(), compiled=True)
    if not ON_GPU:  # There is no graph to keep the compiled layers in.
        monkeypatch.setattr(runner, "_capture", lambda step: (step(), step)[1])
    check_random_trees(model, runner, steps=6 if ON_GPU else 1, prompt_lengths=(9,))
    assert not [record for record in caplog.records if record.name == "stbon"]
