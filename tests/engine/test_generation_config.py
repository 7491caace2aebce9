"""A checkpoint's own generation settings, through the engine, the adapters and evaluation."""

import pytest
from transformers import GenerationConfig

from stbon_engine import Engine
from stbon_engine.evaluation import Item, Task, evaluate
from stbon_engine.evaluation.runs import ModelRuns
from stbon_engine.model.generation import GenerationDefaults
from stbon_integrations.langchain import ChatSTBoN
from stbon_integrations.llama_index import STBoNLLM
from tests import oracle
from tests.adapters.engines import CHATML
from tests.engine.checkpoints import GREEDY, PROMPT, assert_greedy, byte_tokenizer, save, small

pytestmark = pytest.mark.usefixtures("quick_closes")

OWN = {"temperature": 3.0, "top_k": 100, "repetition_penalty": 1.2}
PAPER = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.0}
SAMPLE = {"raw": True, "best_of": 1, "max_tokens": 12, "seed": 0}


def saved_with(folder, family="llama", **settings):
    model = small(family)
    model.generation_config.update(**settings)
    return model, save(model, folder)


@pytest.mark.parametrize("runner", ["fast", "portable"])
def test_suppressed_tokens_are_never_drawn(tmp_path, runner):
    # Gemma 2 caps its logits after the head, which would undo a mask that came before.
    banned = [*range(3, 290), 10**6]
    model, folder = saved_with(tmp_path, "gemma2", suppress_tokens=banned)
    with Engine(folder, runner=runner) as engine:
        assert_greedy(engine, model)
        options = {"best_of": 4, "temperature": 100, "top_k": 0, "strategy": "consensus"}
        result = engine.generate(PROMPT, **SAMPLE | options)
    assert not set(banned) & {token for branch in result.trace.branches for token in branch}


def test_stop_strings_hold_beside_a_calls_own(tmp_path):
    tokenizer = byte_tokenizer()
    pieces = [tokenizer.decode(t) for t in oracle.greedy(small(), tokenizer.encode(PROMPT), 6)]
    stop = next(piece for piece in reversed(pieces) if piece.isascii())
    with Engine(saved_with(tmp_path, stop_strings=stop)[1]) as engine:
        for own in (None, ["never written"]):
            result = engine.generate(PROMPT, stop=own, **GREEDY)
            assert (result.finish_reason, stop in result.text) == ("stop", False)


def test_the_checkpoints_sampling_holds_where_the_caller_gives_none(tmp_path):
    _, folder = saved_with(tmp_path / "own", do_sample=True, **OWN)
    with Engine(saved_with(tmp_path / "plain")[1]) as plain:
        own, paper = (plain.generate(PROMPT, **SAMPLE | given).text for given in (OWN, {}))
    assert own != paper
    chat = ChatSTBoN(model_id=folder, **SAMPLE)
    assert (chat.invoke(PROMPT).text, chat.invoke(PROMPT, **PAPER).text) == (own, paper)
    assert chat.invoke(PROMPT, temperature=None).text == own
    for given, text in (({}, own), (PAPER, paper)):
        restored = STBoNLLM.from_json(STBoNLLM(model_id=folder, **SAMPLE | given).to_json())
        assert restored.complete(PROMPT).text == text
    # LangChain's cache must keep the two apart.
    assert chat._get_llm_string() != chat._get_llm_string(**PAPER)


@pytest.mark.parametrize(
    "greedy",
    [
        {"do_sample": False},
        {"top_k": 1},
        {"temperature": 0.0},
        {"temperature": 1e-6},
        {"top_p": 0.001},
    ],
    ids=str,
)
def test_a_greedy_checkpoint_does_not_turn_best_of_n_off(greedy):
    config = GenerationConfig(**{"do_sample": True} | OWN | greedy)
    assert GenerationDefaults.of(config).sampling == {"repetition_penalty": 1.2}


def test_a_bad_setting_is_named_and_the_rest_hold(warned):
    config = GenerationConfig(do_sample=True, top_k=-1, top_p=0.5)
    assert GenerationDefaults.of(config).sampling == {"top_p": 0.5}
    assert warned("generation_config is ignored: top_k=-1") == 1


def test_a_recording_is_filed_under_the_values_that_made_it(tmp_path, monkeypatch):
    """The model is in a hub cache, where no file's date tells that it changed."""
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    model, folder = saved_with(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    loads, load = [], ModelRuns.engine
    monkeypatch.setattr(ModelRuns, "engine", lambda runs: loads.append(1) or load(runs))

    def samples_anew(**options):
        loads.clear()
        evaluate(
            "someone/tiny",
            Task("one", [Item(PROMPT, "1")]),
            strategies=["st-bon"],
            grader=lambda answer, reference: 0,
            timed=0,
            out=tmp_path,
            loading={"cache_dir": tmp_path, "local_files_only": True},
            **SAMPLE | options,
        )
        return bool(loads)

    assert samples_anew()
    model.generation_config.update(do_sample=True, **OWN)
    model.generation_config.save_pretrained(folder)
    assert [samples_anew(**given) for given in (PAPER, {}, OWN)] == [False, True, False]
    model.generation_config.update(suppress_tokens=[5])
    model.generation_config.save_pretrained(folder)
    assert samples_anew(**PAPER)


def test_an_evaluation_gives_a_thinking_model_the_room_that_a_live_call_has(tmp_path, monkeypatch):
    template, limits, start = CHATML + "<think>\n", [], Engine.start

    def watch(engine, stream, prompt, options, strategy=None):
        limits.append(options.max_tokens)
        start(engine, stream, prompt, options.model_copy(update={"max_tokens": 4}), strategy)

    monkeypatch.setattr(Engine, "start", watch)
    settings = {"strategies": ["st-bon"], "grader": lambda *_: 0, "timed": 0, "best_of": 2}
    settings |= {"out": tmp_path, "loading": {"chat_template": template}}
    folder, task = saved_with(tmp_path / "model")[1], Task("one", [Item(PROMPT, "1")])
    for options, limit in (({}, 3072), ({"thinking_budget": 9}, 1033), ({"max_new_tokens": 7}, 7)):
        limits.clear()
        evaluate(folder, task, **settings | options)
        assert set(limits) == {limit}


def test_an_unset_limit_stays_unset_through_json_and_templates_are_told_apart(tmp_path):
    restored = STBoNLLM.from_json(STBoNLLM(model_id=saved_with(tmp_path)[1]).to_json())
    assert "max_tokens" not in restored._options({})
    objects = {"model": small(), "tokenizer": byte_tokenizer()}
    chats = [ChatSTBoN(**objects, chat_template=CHATML + end) for end in ("", "Sure")]
    plain, longer = (chat.get_engine().count_tokens("Hi") for chat in chats)
    assert longer == plain + 4
