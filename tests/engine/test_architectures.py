"""Multimodal wrappers, unusual precisions and streams, and which blocks are fused."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from stbon_engine import Engine
from stbon_engine.model import fusion
from tests import oracle
from tests.engine.checkpoints import PROMPT, assert_greedy, save, small
from tests.engine.trees import VOCABULARY, build, check_random_trees

pytestmark = pytest.mark.usefixtures("quick_closes")

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
PIXTRAL = VISION | {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 16}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
WRAPPERS = {
    "mistral-small-3": ("mistral3", {"model_type": "mistral"}, PIXTRAL),
    "ministral-3": ("mistral3", {"model_type": "ministral3"}, PIXTRAL),
    "mistral-small-4": ("mistral3", {"model_type": "mistral4"} | LATENT | EXPERTS, PIXTRAL),
    "qwen3-vl": ("qwen3_vl", MROPE, QWEN_VISION),
    "qwen2.5-vl": ("qwen2_5_vl", MROPE, QWEN_VISION),
    "gemma3": ("gemma3", {}, VISION | {"num_attention_heads": 2}),
}


def tiny(kind, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TEXT | settings)).eval()


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_multimodal_model_loads_as_its_text_half(name, tmp_path):
    kind, text, vision = WRAPPERS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=dict(vision))
    model = AutoModelForMultimodalLM.from_config(config).eval()
    with Engine(save(model, tmp_path), runner="fast") as engine:
        assert_greedy(engine, model)
        with engine.paused():
            check_random_trees(model, engine.runner, steps=1)
        text_half = torch.nn.ModuleList([model.get_decoder(), model.lm_head])
        assert engine.weight_bytes < sum(p.nbytes for p in text_half.parameters()) + 1000


@pytest.mark.parametrize("runner", ["fast", "portable"])
def test_nemotron_3_loads_in_bfloat16(runner):
    """It widens its logits to float32, which says nothing of how exact they are."""
    model = small("nemotron3", num_experts_per_tok=4).bfloat16()
    check_random_trees(model, build(model, runner=runner), steps=1, tolerance=0.1)


def test_deepseek_v4_votes_on_the_mean_of_its_streams(tmp_path, warned):
    sizes = {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "num_key_value_heads": 1}
    sizes |= {"index_head_dim": 16, "index_n_heads": 2, "partial_rotary_factor": 0.5}
    model = tiny(
        "deepseek_v4",
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        mlp_layer_types=["moe", "moe"],
        sliding_window=8,
        **sizes | EXPERTS,
    )
    with Engine(save(model, tmp_path)) as engine:
        assert_greedy(engine, model)
        result = engine.generate(PROMPT, raw=True, best_of=4, window=9, max_tokens=14, seed=0)
    assert warned("takes the portable") == 1

    def averaged(*args, **kwargs):
        output = model(*args, **kwargs)
        output.hidden_states = [h.mean(2) if h.dim() == 4 else h for h in output.hidden_states]
        return output

    averaged.device = model.device
    oracle.assert_is_st_bon(averaged, result, max_tokens=14, window=9)


def fused_parts(layer):
    return {name for name, part in layer.named_children() if isinstance(part, fusion.Block)}


NORMS = {"input_layernorm", "post_attention_layernorm"}


@pytest.mark.parametrize(
    ("kind", "settings", "fused"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, {"self_attn", "mlp", *NORMS}),
        ("granite", {}, {"self_attn", "mlp", *NORMS}),
        ("qwen3", {}, {"self_attn", "mlp", *NORMS}),
        ("phi3", {"partial_rotary_factor": 0.5}, {"self_attn", *NORMS}),
        ("gemma3_text", {}, {"self_attn", "mlp"}),  # Its norms add 1 to their weights.
        ("ministral3", {}, {"mlp", *NORMS}),  # It scales queries past 16,384 tokens.
        ("olmo", {"clip_qkv": 100.0}, {"mlp"}),
        ("cohere", {}, {"mlp"}),  # It rotates neighbours.
    ],
)
def test_blocks_are_fused_by_what_they_compute(kind, settings, fused):
    model = tiny(kind, **settings)
    runner = build(model, runner="fast")
    assert [fused_parts(layer) for layer in runner.decoder.layers] == [fused] * 2
    check_random_trees(model, runner, steps=1)


def test_a_wrong_fusion_is_not_used_and_no_random_number_is_spent(monkeypatch):
    monkeypatch.setattr(fusion.GatedMLP, "forward", lambda self, x: x)
    model = small().bfloat16()
    state = torch.get_rng_state()
    assert fused_parts(build(model, runner="fast").decoder.layers[0]) == {"self_attn", *NORMS}
    assert torch.equal(state, torch.get_rng_state())
