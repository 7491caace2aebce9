"""Every family's logits and hidden states against plain transformers."""

import copy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Llama4ForConditionalGeneration

from stbon_engine import Engine, ModelLoadError
from stbon_engine.model import fusion, int8, linears
from stbon_engine.model.survey import UnsupportedModelError
from stbon_engine.runners import fast, probe
from tests import oracle
from tests.engine.trees import VOCABULARY, build, check_random_trees
from tests.models import FAST_FAMILIES, PORTABLE_FAMILIES, tiny_model, tokenizer

CACHES = {"BlockTable": "full", "SlidingTable": "windowed", "StateTable": "recurrent"}


@pytest.mark.parametrize("owned", [True, False])
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_fast_runner_matches_transformers(family, owned):
    model = tiny_model(family, vocab_size=VOCABULARY)
    check_random_trees(model, build(model, owned=owned, runner="fast"))


@pytest.mark.parametrize("family", PORTABLE_FAMILIES)
def test_other_models_take_the_portable_runner_and_match(family, warned):
    model = tiny_model(family, vocab_size=VOCABULARY)
    runner = build(model, owned=False)
    assert (runner.name, warned("takes the portable")) == ("portable", 1)
    check_random_trees(model, runner, steps=8, prompt_lengths=(42, 75))


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma3", "gpt2", "lfm2", "bamba", "phi4-mini"]
)
def test_portable_runner_matches_on_plain_models(family):
    model = tiny_model(family, vocab_size=VOCABULARY)
    check_random_trees(model, build(model, runner="portable"), prompt_lengths=(39, 98))


@pytest.mark.parametrize("family", ["llama-tied-mha", "gemma3", "gpt2"])
def test_bfloat16_stays_within_rounding(family):
    model = tiny_model(family, vocab_size=VOCABULARY, initializer_range=0.05)
    half = copy.deepcopy(model).bfloat16()
    check_random_trees(model, build(half, runner="fast"), tolerance=0.06)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_int8_stays_near_the_logits(family):
    model = tiny_model(family, vocab_size=VOCABULARY, initializer_range=0.05)
    check_random_trees(model, build(model, quantize="int8"), tolerance=0.05)


@pytest.mark.parametrize("family", ["llama-tied-mha", "qwen2", "gemma3", "gpt2", "phi3", "mixtral"])
def test_a_half_checkpoint_in_float32_keeps_float32s_precision(family):
    model = tiny_model(family, vocab_size=VOCABULARY)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    check_random_trees(model, build(model, runner="fast"), tolerance=2e-5)


@pytest.mark.skipif(not linears._has_fbgemm(), reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("change", "halved"),
    [
        (lambda weight: weight.bfloat16(), True),
        (lambda weight: weight.half(), True),
        (lambda weight: weight, False),
        (lambda weight: (weight * 1e-4).bfloat16(), False),
        (lambda weight: (weight * 1e7).bfloat16(), False),
    ],
)
def test_weights_are_halved_only_where_nothing_is_lost(change, halved):
    torch.manual_seed(0)
    weight, x = change(torch.randn(301, 77) * 0.02).float(), torch.randn(1, 11, 77) * 1e5
    linear, exact = linears.best_linear(weight, None), x.double() @ weight.double().T
    assert isinstance(linear, linears.HalfStoredLinear) == halved
    assert (linear(x) - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize(
    ("kernel", "tolerance"), [(int8._integer_product, 1e-3), (int8._widening_product, 1e-2)]
)
def test_each_int8_kernel_multiplies_rows_with_outliers(kernel, tolerance, rows):
    torch.manual_seed(0)
    weight, scale = torch.randint(-127, 128, (41, 75), dtype=torch.int8), torch.rand(41)
    x = torch.randn(rows, 75).index_fill_(1, torch.tensor(3), 100)
    exact = x @ weight.float().T * scale
    assert (kernel(weight, scale)(x) - exact).norm() < tolerance * exact.norm()


def test_the_text_half_of_a_multimodal_model_takes_the_fast_runner():
    text = tiny_model("gemma3", vocab_size=VOCABULARY).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config={**vision, "num_attention_heads": 2}
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    check_random_trees(model, build(model, runner="fast"))


@pytest.mark.parametrize("part", ["shared", "skipped"])
def test_the_check_at_load_reads_the_shared_prompt_and_a_draft(monkeypatch, part):
    def spoiled(*given, real=fast.attention_metadata):
        metadata = real(*given)
        if part == "shared":
            metadata.shared.stop = metadata.shared.start
        else:
            metadata.skipped[:] = 0
        return metadata

    monkeypatch.setattr(fast, "attention_metadata", spoiled)
    with pytest.raises(ModelLoadError, match="a row is off by"):
        build(tiny_model(vocab_size=VOCABULARY), runner="fast")


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
@torch.inference_mode()
def test_the_check_of_a_gpus_long_step_allows_for_experts_that_rounding_changes(
    family, monkeypatch
):
    monkeypatch.setattr(probe, "_CPU_PROMPT", probe._GPU_PROMPT)
    model = tiny_model(family, vocab_size=VOCABULARY).bfloat16()
    runner, check = build(model, runner="fast"), probe.Probe(model).check
    check(runner, [100])
    logits = runner.logits
    monkeypatch.setattr(runner, "logits", lambda states: logits(states).roll(1, 0))
    with pytest.raises(UnsupportedModelError, match="a row is off by"):
        check(runner, [100])


def test_the_docs_give_each_familys_runner_and_features(warned):
    def row(family):
        runner = build(tiny_model(family, vocab_size=VOCABULARY), owned=False)
        kinds = {type(table).__name__ for table in runner.cache.new(1).tables}
        held = [words for name, words in CACHES.items() if name in kinds] or ["transformers'"]
        marks = [
            "Yes" if has else "No" for has in (runner.cache.shares_prefixes, runner.takes_drafts)
        ]
        return f"| {' | '.join([f'`{family}`', runner.name, ', '.join(held), *marks])} |"

    families = [name for name in FAST_FAMILIES if not name.startswith("llama-")]
    table = "\n".join(map(row, [*families, *PORTABLE_FAMILIES, "gemma3n", "qwen4"]))
    assert warned("takes the portable") == table.count("portable")
    assert table in (Path(__file__).parents[2] / "docs" / "models.md").read_text(), table


def test_a_wrong_fusion_is_caught_at_load(monkeypatch, warned):
    monkeypatch.setattr(fusion.GatedMLP, "forward", lambda self, x: x)
    monkeypatch.setattr("stbon_engine.model.equivalence._agree", lambda *_: True)
    model = tiny_model(vocab_size=VOCABULARY)
    assert build(model, owned=False).name == "portable"
    assert warned("a row is off by.*takes the portable") == 1
    with pytest.raises(ModelLoadError, match="against transformers, a row is off by"):
        build(model, runner="fast")


@pytest.mark.parametrize("family", ["qwen3", "mistral", "mamba", "lfm2", "qwen3.5", "llama4"])
def test_whole_requests_match_transformers(family, warned):
    model = tiny_model(family)
    with Engine(model=model, tokenizer=tokenizer()) as engine:
        result = engine.generate("Hello there", temperature=0, max_tokens=16)
        assert result.token_ids == oracle.greedy(model, result.prompt_token_ids, 16)
        result = engine.generate("Hello there", best_of=4, window=5, max_tokens=16, seed=0)
        oracle.assert_is_st_bon(model, result, max_tokens=16, window=5)
    assert warned("takes the portable") == (family in PORTABLE_FAMILIES)


@pytest.mark.parametrize("family", ["opt-narrow", "gemma3n", "qwen4"])
def test_hidden_states_of_other_shapes_give_a_vote(family, make_engine, warned):
    result = make_engine(tiny_model(family)).generate("Hi", best_of=3, max_tokens=6, seed=0)
    assert torch.tensor(result.trace.features).isfinite().all()
    assert result.trace.winner in result.trace.votes
    assert warned("takes the portable") == 1


def test_a_model_whose_cache_forks_wrongly_is_refused_at_load():
    with pytest.raises(ModelLoadError, match="MiniMaxForCausalLM cannot run in branches"):
        build(tiny_model("minimax", vocab_size=VOCABULARY), runner="portable")


@pytest.mark.parametrize(
    ("family", "state", "token"),
    [("mamba", 3 * 2 * 96 * 4 * 4, 0), ("lfm2", 2 * 64 * 3 * 4, 256), ("llama", 0, 768)],
)
def test_the_portable_runner_counts_keys_and_recurrent_states(family, state, token):
    cache = build(tiny_model(family, vocab_size=VOCABULARY), runner="portable").cache
    assert 0 <= cache.bytes_for(1600) - (state + 1600 * token) < cache.pools[0].block_bytes


def test_a_handed_in_llama_4_wrapper_takes_the_fast_runner(make_engine):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "projector_input_dim": 16, "projector_output_dim": 16}
    text = tiny_model("llama4").config.to_dict()
    model = Llama4ForConditionalGeneration(
        AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    ).eval()
    result = make_engine(model, runner="fast").generate("Hi", temperature=0, max_tokens=4)
    assert result.token_ids == oracle.greedy(model, result.prompt_token_ids, 4)


def test_a_model_that_is_given_away_and_fails_the_check_still_loads(
    make_engine, monkeypatch, warned
):
    monkeypatch.setattr(
        fast.EagerAttention, "__call__", lambda _, spec, query, kv: query.flatten(1)[None]
    )
    assert make_engine(take_weights=True).runner_name == "portable"
    assert warned("off by.*takes the portable") == 1
