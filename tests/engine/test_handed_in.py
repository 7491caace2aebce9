"""An engine answers with a model object as it is at the time of the call."""

import copy
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model

from stbon_engine import Engine, ModelLoadError
from stbon_engine.model.watch import ModelWatch
from stbon_integrations.langchain import ChatSTBoN
from tests import oracle
from tests.engine.checkpoints import GREEDY, PROMPT, assert_greedy, byte_tokenizer, small

pytestmark = pytest.mark.usefixtures("quick_closes")


def two_adapters():
    def config():
        return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)

    model = get_peft_model(small(), config(), adapter_name="x")
    model.add_adapter("y", config())
    return model.eval()


def first_values(model):
    return model.model.layers[0].self_attn.v_proj


def test_each_adapter_answers_in_its_turn():
    model, tokenizer, texts = two_adapters(), byte_tokenizer(), []
    first = ChatSTBoN(model=model, tokenizer=tokenizer, **GREEDY)
    for name in "xyx":
        model.set_adapter(name)
        tokens = oracle.greedy(model, tokenizer.encode(PROMPT), 6)
        texts.append(ChatSTBoN(model=model, tokenizer=tokenizer, **GREEDY).invoke(PROMPT).text)
        assert first.invoke(PROMPT).text == texts[-1] == tokenizer.decode(tokens).rstrip("\ufffd")
    assert texts[0] == texts[2] != texts[1]
    with first.get_engine() as engine:
        assert engine.runner_name == "fast"
        with model.disable_adapter():
            assert_greedy(engine, small())
        model.merge_adapter()
        assert_greedy(engine, model)


CHANGES = {
    "in place": lambda model: first_values(model).weight.neg_(),
    "through data": lambda model: first_values(model).weight.data.neg_(),
    "state dict": lambda model: model.load_state_dict(small(initializer_range=1.0).state_dict()),
    "module": lambda model: setattr(model.model.layers[0], "mlp", torch.nn.Identity()),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda *a: -a[2]),
    "setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", -1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_hides_behind_the_prefix_cache(change):
    model = small()
    with Engine(model=model, tokenizer=byte_tokenizer()) as engine:
        before = assert_greedy(engine, copy.deepcopy(model))
        assert engine.generate(PROMPT, **GREEDY).usage.cached_tokens == len(PROMPT)
        with torch.no_grad():
            CHANGES[change](model)
        assert assert_greedy(engine, model).token_ids != before.token_ids


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3", "phi4-mini"])
def test_the_engines_own_work_is_no_change(family):
    with Engine(model=small(family), tokenizer=byte_tokenizer()) as engine:
        runner = engine.runner
        for _ in range(2):
            engine.generate(PROMPT, **GREEDY)
        assert engine.runner is runner


def test_a_chat_template_applies_to_a_copy_of_the_tokenizer():
    template = "Q: {{ messages[0].content }}"
    with Engine(model=small(), tokenizer=byte_tokenizer(), chat_template=template) as engine:
        assert engine.generate("Hi", max_tokens=1).prompt_token_ids == engine.encode("Q: Hi")
    assert byte_tokenizer().chat_template is None


def test_rounded_copies_follow_their_weights():
    model = small()
    with Engine(model=model, tokenizer=byte_tokenizer(), quantize="int8") as engine:
        before = engine.generate(PROMPT, **GREEDY)
        CHANGES["through data"](model)
        (after,) = engine.batch([PROMPT], **GREEDY)
    with Engine(model=model, tokenizer=byte_tokenizer(), quantize="int8") as fresh:
        assert before.token_ids != after.token_ids == fresh.generate(PROMPT, **GREEDY).token_ids


def test_a_running_call_ends_before_the_model_is_read_again():
    model, scoring, go_on = small(), threading.Event(), threading.Event()

    def reward(prompt, answer):
        scoring.set()
        return float(go_on.wait(30))

    with Engine(model=model, tokenizer=byte_tokenizer()) as engine:
        options = {"strategy": "reward", "reward": reward, "best_of": 2, "temperature": 1}
        results = []
        slow = threading.Thread(
            target=lambda: results.append(engine.generate(PROMPT, **GREEDY | options, seed=0))
        )
        slow.start()
        assert scoring.wait(30)
        CHANGES["through data"](model)
        threading.Timer(0.2, go_on.set).start()
        assert_greedy(engine, model)
        slow.join()
    assert len(results[0].token_ids) == 6


def test_a_change_that_cannot_run_fails_only_until_it_is_undone():
    model = small()
    with Engine(model=model, tokenizer=byte_tokenizer(), runner="fast") as engine:
        norm, model.model.norm = model.model.norm, torch.nn.Linear(3, 3)
        for _ in range(2):
            with pytest.raises(ModelLoadError, match="LlamaForCausalLM"):
                engine.generate(PROMPT, **GREEDY)
        model.model.norm = norm
        assert_greedy(engine, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_least_edit_is_seen_and_nothing_else(dtype):
    layer, seen = torch.nn.Linear(128, 300, dtype=dtype), []
    layer.weight.data = torch.randn(300 * 128 + 1).to(dtype)[1:].view(300, 128)  # Not aligned.
    watch, data = ModelWatch(layer), layer.weight.data
    edits = {
        "nothing": layer.eval,
        "rows": lambda: data[50:52].copy_(data[50:52].flip(0)),
        "columns": lambda: data[9:99, :8].copy_(data[9:99, :8].roll(4, 1)),
        **{at: lambda at=at: data.view(-1)[at].neg_() for at in (0, 5000, 5001, -1)},
    }
    for name, edit in edits.items():
        edit()
        watch.if_changed(lambda name=name: seen.append(name))
    assert seen == list(edits)[1:]
