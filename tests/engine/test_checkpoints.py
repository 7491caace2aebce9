"""Checkpoints in each format, loaded from disk and compared with plain transformers."""

import copy
import json
import shutil
import sys
from pathlib import Path

import gguf
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from stbon_engine import Engine, ModelLoadError, OptionError, devices
from stbon_engine.model.experts import Int8Experts
from stbon_integrations.llama_index import STBoNLLM
from tests.engine.checkpoints import assert_greedy, byte_tokenizer, save, small
from tests.engine.trees import build, check_random_trees

pytestmark = pytest.mark.usefixtures("quick_closes")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(small(tie_word_embeddings=True), tmp_path_factory.mktemp("base"))


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_lora(base, folder, **settings):
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    adapted = get_peft_model(load(base), LoraConfig(**settings))
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_a_lora_folder_is_merged_for_the_fast_runner(base, tmp_path, settings):
    adapted = save_lora(base, tmp_path, **settings)
    with Engine(tmp_path, runner="fast") as engine, engine.paused():
        check_random_trees(adapted, engine.runner, steps=1)
    assert STBoNLLM(model_id=tmp_path).get_context_window() == 2048


def test_a_pickled_adapter_loads_only_when_asked_for(base, tmp_path):
    adapted, weights = save_lora(base, tmp_path), tmp_path / "adapter_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    with pytest.raises(ModelLoadError, match="allow_pickle=True"):
        Engine(tmp_path)
    with Engine(tmp_path, allow_pickle=True) as engine:
        assert_greedy(engine, adapted)
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)  # Now transformers would read it.
    with pytest.raises(ModelLoadError, match="allow_pickle=True"):
        Engine(tmp_path)


def test_an_adapter_beside_its_model_applies(base, tmp_path):
    adapted = save_lora(base, shutil.copytree(base, tmp_path / "both"))
    with Engine(tmp_path / "both", runner="fast") as engine:
        assert_greedy(engine, adapted)


def test_an_adapter_that_cannot_apply_says_why(base, tmp_path, monkeypatch):
    save_lora(base, tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items() if ".0." not in k}, weights)
    with pytest.raises(ModelLoadError, match=r"does not fit .* 14 weights"):
        Engine(tmp_path)
    edit_json(tmp_path / "adapter_config.json", megatron_config={"any": 1})
    with pytest.raises(ModelLoadError, match="not a plain LoRA"):
        Engine(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ModelLoadError, match="pip install peft"):
        Engine(tmp_path)


def save_gguf(model, file):
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(byte_tokenizer().convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([3] * 3 + [1] * (config.vocab_size - 3))
    writer.add_token_merges(["a 1"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file_loads_by_its_path_or_its_name(tmp_path):
    save_gguf(small(), tmp_path / "tiny.gguf")
    reference = load(tmp_path, gguf_file="tiny.gguf", dtype=torch.float32)
    for source, options in [(tmp_path / "tiny.gguf", {}), (tmp_path, {"gguf_file": "tiny.gguf"})]:
        with Engine(source, dtype="float32", runner="fast", **options) as engine:
            assert_greedy(engine, reference)


def save_compressed(folder, scheme):
    model = small(hidden_size=128, intermediate_size=256, head_dim=32, num_hidden_layers=2)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if own := getattr(layer, "quantization_scheme", None):
            groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), own.weights)
            layer.weight_scale.data.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(model, folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_DYNAMIC"])
def test_compressed_tensors_stay_compressed_on_the_fast_runner(tmp_path, scheme):
    save_compressed(tmp_path, scheme)
    reference = load(tmp_path)
    with Engine(model=reference, tokenizer=byte_tokenizer(), runner="fast") as lent:
        before = lent.generate("Hi", raw=True, temperature=0, max_tokens=2)
        assert hasattr(reference, "ct_decompress_hook")
    with Engine(tmp_path, runner="fast") as engine:
        assert engine.generate("Hi", raw=True, temperature=0, max_tokens=2).text == before.text
        assert_greedy(engine, reference)  # Which unpacks it.
        assert engine.weight_bytes < reference.get_memory_footprint() / 2
    with pytest.raises(OptionError, match="already quantized"):
        Engine(tmp_path, quantize="int8")


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_stays_quantized_under_a_lora(base, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(**{bits: True}, bnb_4bit_quant_type="nf4", llm_int8_threshold=0.0)
    folder = save(load(base, quantization_config=config, device_map="cpu"), tmp_path / "bnb")
    with Engine(folder, runner="fast") as engine:
        assert_greedy(engine, load(folder))
        assert engine.weight_bytes < load(base).get_memory_footprint() / 2
    save_lora(folder, tmp_path / "lora")
    with Engine(tmp_path / "lora", runner="fast") as engine:
        assert_greedy(engine, PeftModel.from_pretrained(load(folder), tmp_path / "lora"))


@pytest.mark.parametrize(("method", "package"), [("awq", "gptqmodel"), ("gptq", "optimum")])
def test_a_missing_package_is_named(base, tmp_path, method, package):
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(ModelLoadError, match=f"pip install {package}"):
        Engine(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
def test_int8_rounds_the_experts_too(family):
    # With every expert chosen, rounding cannot change the routing.
    model = small(family, initializer_range=0.05, num_experts_per_tok=4, moe_intermediate_size=96)
    runner = build(model, quantize="int8")
    check_random_trees(model, runner, tolerance=0.05, steps=1)
    assert max(weight.numel() for weight in runner.decoder.layers.parameters()) <= 4 * 64


def test_int8_experts_with_biases_and_another_layout():
    experts = small("gpt-oss", initializer_range=0.05).model.layers[0].mlp.experts
    with torch.no_grad():
        experts.gate_up_proj_bias.normal_()
        experts.down_proj_bias.normal_(std=0.1)
        inputs = torch.randn(9, 64), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
        ours, theirs = Int8Experts(experts)(*inputs), experts(*inputs)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_int8_names_what_it_cannot_round(warned):
    model = small(initializer_range=0.05)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.__class__ = type("Special", (torch.nn.Linear,), {})
    build(model, quantize="int8")
    assert warned("int8 leaves 1 weights .* '1.mlp") == 1


def test_the_hubs_files_come_from_cache_dir(base, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    assert STBoNLLM(model_id="someone/tiny", **options).get_context_window() == 2048
    with Engine("someone/tiny", **options) as engine:
        assert_greedy(engine, load(base))
    with pytest.raises(ModelLoadError, match="someone/tiny"):
        Engine("someone/tiny", local_files_only=True)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_config_with_no_dtype_runs_as_its_weights_are_stored(tmp_path, monkeypatch, is_native):
    folder = save(copy.deepcopy(small()).bfloat16(), tmp_path)
    edit_json(Path(folder) / "config.json", dtype=None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    monkeypatch.setattr(devices.private, "onednn_takes_bfloat16", lambda: True)
    with Engine(folder, device="cpu") as engine:
        assert engine.runner.decoder.dtype == (torch.bfloat16 if is_native else torch.float32)
