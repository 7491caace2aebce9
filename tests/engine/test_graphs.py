"""The CUDA path. Without a GPU, the same padded steps run under Triton's interpreter."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from stbon_engine.model.survey import has_experts
from stbon_engine.runners import selection
from stbon_engine.runners.capture import GraphCapture, uncaptured
from tests import oracle
from tests.engine.stepping import stepping
from tests.engine.trees import VOCABULARY, build, check_random_trees
from tests.models import FAST_FAMILIES, tiny_model

pytest.importorskip("triton")

from stbon_engine.attention import triton_kernels
from stbon_engine.runners import graphed as graphs
from stbon_engine.runners.graphed import GraphedRunner

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# A CPU-only build of torch cannot index even a fake CUDA tensor.
FAKE_DEVICE = "cuda" if torch.backends.cuda.is_built() else "cpu"


def like_a_graph(step):
    """As a capture does, it runs the step once, and a replay overwrites the last one's output."""
    output = step()
    return lambda: output.copy_(step())


def capture():
    return GraphCapture() if ON_GPU else like_a_graph


@torch.inference_mode()
def graphed(model, capture, *, rows=96 if ON_GPU else 16, compiled=False):
    decoder = build(model, device=DEVICE, runner="fast", cuda_graphs=False).decoder
    return GraphedRunner(decoder, model.config.vocab_size, capture, rows, compiled=compiled)


def two_layers(family, **changes):
    if not ON_GPU:  # The interpreter takes its time over each layer, row and head.
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        changes |= {"num_hidden_layers": 2} | (heads if family != "gpt2" else {})
        if kinds := FAST_FAMILIES[family][1].get("layer_types"):
            changes |= {"layer_types": kinds[:2]}
        if family == "qwen3.5":
            changes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return tiny_model(family, **{"vocab_size": VOCABULARY} | changes)


@pytest.fixture
def gpu_paths(monkeypatch):
    """Makes a load try these captures as it tries its own on a GPU, on few and small buckets."""

    def use(*captures):
        paths = [(f"path {at}", lambda own=own: own, False) for at, own in enumerate(captures)]
        monkeypatch.setattr(selection, "_gpu_paths", lambda *_: paths)
        monkeypatch.setattr(graphs, "_BUCKETS", (1, 4, 16, 1024))
        monkeypatch.setattr(selection.StepLimits, "most_rows", 16)

    return use


@pytest.mark.parametrize("family", FAST_FAMILIES if ON_GPU else ["gemma2", "qwen3.5"])
def test_the_padded_step_matches_transformers(family, warned):
    model = two_layers(family)
    runner = (
        build(model, device=DEVICE, compile=False)
        if ON_GPU
        else graphed(model, uncaptured, rows=32)
    )
    check_random_trees(model, runner, steps=3, prompt_lengths=(9, 70 if ON_GPU else 20))
    assert isinstance(runner, GraphedRunner)
    assert warned("routed on the host") == has_experts(model)


def test_whole_calls_overlap_through_the_graphs_and_match(make_engine, gpu_paths):
    """Sampling and the sums are graphs too, and the pools grow and shrink under them."""
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=1, num_attention_heads=2)
    options = {"raw": True, "best_of": 3, "window": 2, "max_tokens": 7, "draft": False}
    expected = [make_engine(model).generate(text, seed=0, **options) for text in ("Hi", "A b c")]
    gpu_paths(capture())
    engine = make_engine(model.to(DEVICE), max_batch_tokens=16)
    assert isinstance(engine.runner, GraphedRunner)
    with stepping(engine) as stepper:
        streams = [stepper.start(text, seed=0, **options) for text in ("Hi", "A b c")]
        stepper.step(3)
        for pool in stepper.cache.pools:
            pool.grow(pool.capacity, 0)
        assert stepper.loop._in_flight
    for stream, plain in zip(streams, expected, strict=True):
        result = stream.result()
        oracle.assert_same_samples(model, result, plain, seed=0)
        oracle.assert_is_st_bon(model, result, max_tokens=7, window=2)


def test_tokens_are_suppressed_inside_the_graphs(make_engine, gpu_paths):
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=1, num_attention_heads=2)
    model.generation_config.suppress_tokens = list(range(10, model.config.vocab_size))
    gpu_paths(capture())
    engine = make_engine(model.to(DEVICE), max_batch_tokens=16)
    result = engine.generate("Hi", raw=True, temperature=0, max_tokens=3, draft=False)
    assert isinstance(engine.runner, GraphedRunner)
    assert result.token_ids == oracle.greedy(model, result.prompt_token_ids, 3)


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


def wrong_at_one_size(step):
    output = step()
    if output.shape[1:] == (16, 64):
        return lambda: output.copy_(step().roll(1, dims=1))
    return step


def wrong_sampler(step):
    return (lambda: step().roll(1, dims=1)) if step().shape == (3, 4) else step


@pytest.mark.parametrize(
    ("bad", "reason"),
    [(broken_capture, "not permitted"), (wrong_at_one_size, "off by"), (wrong_sampler, "off by")],
)
def test_a_bad_path_is_logged_at_load_and_the_next_is_checked_too(bad, reason, gpu_paths, warned):
    model = two_layers("llama", num_key_value_heads=1)
    gpu_paths(bad, broken_capture)
    runner = build(model, device=DEVICE)
    assert (runner.name, isinstance(runner, GraphedRunner)) == ("fast", False)
    assert (warned(f"without path 0.*{reason}"), warned("without path 1")) == (1, 1)
    check_random_trees(model, runner)


def test_a_wrong_eager_attention_costs_no_graph_and_never_answers(gpu_paths, monkeypatch, warned):
    model = two_layers("llama", num_key_value_heads=1)
    monkeypatch.setattr(
        "stbon_engine.attention.eager.EagerAttention.__call__",
        lambda self, spec, query, key_value: query.reshape(1, len(query), -1),
    )
    gpu_paths(capture())
    assert isinstance(build(model, device=DEVICE, owned=False), GraphedRunner)
    gpu_paths(broken_capture)
    assert build(model, device=DEVICE, owned=False).name == "portable"
    assert (warned("without path 0"), warned("off by.*portable")) == (1, 1)


def test_the_kernel_declares_that_it_writes_the_cache():
    schema = triton_kernels.attend._opoverload._schema
    assert [arg.name for arg in schema.arguments if arg.is_write] == ["location"]


@pytest.mark.parametrize("family", ["llama", "llama-dynamic-rope", "qwen3", "gemma3", "gpt2"])
@torch.inference_mode()
def test_the_layers_trace_whole(family):
    """A host sync or a shape that depends on data would break the trace."""
    runner = graphed(two_layers(family), uncaptured, rows=4)
    decoder, table, traced = runner.decoder, runner._layers[4]._table, []

    def record(graph, inputs):
        traced.append(graph)
        return lambda *_: [None] * len(graph.graph.output_node().args[0])

    def run():
        attention = graphs.TableAttention(table, runner._layout)
        decoder.run(runner.resolved(table[0]), table[1], attention, None, table[2], states)

    states = decoder.new_states(4, hidden=False)
    torch.compiler.reset()
    torch.compile(run, fullgraph=True, dynamic=False, backend=record)()
    (graph,) = traced
    calls = [str(node.target) for node in graph.graph.nodes]
    assert sum("stbon.attend" in call for call in calls) == len(decoder.layers)
    assert not {"item", "nonzero", "tolist"} & set(calls)


@torch.no_grad()
def test_all_that_is_captured_runs_on_fake_tensors(monkeypatch):
    """A fake tensor has no data, so reading one on the host raises, as it would in a capture."""
    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("stbon_engine.cache.manager.free_bytes", lambda _: 2**20)
    monkeypatch.setattr("stbon_engine.cache.storage.Buffer.resize", fake_resize)
    real, outputs = build(two_layers("qwen3"), owned=False, runner="fast").decoder, []
    with FakeTensorMode(allow_non_fake_inputs=True):
        monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: 0)
        GraphedRunner(faked(real), VOCABULARY, lambda s: outputs.append(s()), 64, compiled=False)
        with pytest.raises(RuntimeError):
            outputs[0].nonzero()
    assert {output.device.type for output in outputs} == {FAKE_DEVICE}
    assert [tuple(output.shape) for output in outputs if 64 in output.shape[:2]] == [
        (real.levels, 64, real.width),
        (3, 64),
        (3, 64),
        (64, 1),
    ]


def fake_resize(buffer, slots, keep):
    heads, _, size = buffer.tensor.shape
    buffer.tensor = buffer.tensor.new_zeros(heads, min(slots, 256), size)


def faked(decoder):
    def fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=FAKE_DEVICE)

    holders = [vars(spec.cache) for spec in decoder.specs]
    for module in (*decoder._body.modules(), *decoder._head.modules()):
        holders += (module._parameters, module._buffers, vars(module))
    for tensors in holders:
        tensors.update({name: fake(t) for name, t in tensors.items() if torch.is_tensor(t)})
    decoder.device = torch.device(FAKE_DEVICE)
    return decoder


@pytest.mark.parametrize(
    "family", ["llama", "gemma3", "qwen3.5"] if ON_GPU else ["llama", "qwen3.5"]
)
@torch.inference_mode()
def test_compiled_layers_match_transformers(family, monkeypatch):
    model = two_layers(family)
    if ON_GPU:
        check_random_trees(model, graphed(model, capture(), compiled=True))
        return
    # Tracing is what can go wrong here, and it needs no C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    runner = graphed(model, uncaptured, rows=16)
    with graphs._compiled_layers(runner.decoder):  # There is no graph to keep them in.
        check_random_trees(model, runner, steps=1, prompt_lengths=(9,))
