import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from stbon_engine.errors import ContextWindowError, OptionError, PromptError
from stbon_engine.model.loading import with_template
from stbon_engine.options import RequestOptions
from tests.models import tokenizer
from tests.prompting.families import (
    CALLS,
    TOKENIZERS,
    TOOLS,
    WRITTEN_CALLS,
    Family,
    family,
    history,
    read,
    tool,
)
from tests.schemas import STRING, record


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


@pytest.mark.parametrize("name", ["smollm2", "qwen", "mistral"])
@pytest.mark.parametrize("text", ["Hello", "", " \n", "こんにちは 👋", "{{ 1 + 1 }} {x}"])
def test_a_string_is_one_user_turn(name, text):
    expected = family(name).tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)
    assert family(name).prepare(text).token_ids == expected["input_ids"]


def test_raw_text_and_text_for_a_base_model_are_sent_as_they_are():
    for name, options in [("smollm2", {"raw": True}), ("mistral", {"raw": True}), ("base", {})]:
        model = family(name)
        assert model.prepare("a story", **options).token_ids == model.tokenizer.encode("a story")


def test_an_empty_text_starts_from_bos():
    gpt2 = Family(AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
    assert gpt2.prepare("").token_ids == [gpt2.tokenizer.bos_token_id]
    assert family("base").prepare("").token_ids == [1]


@pytest.mark.parametrize("name", ["mistral", "base"])
@pytest.mark.parametrize(("prompt", "raw"), [("a", 0), ("a", 1), ("<s>a", 1), ([user("a")], 0)])
def test_exactly_one_bos(name, prompt, raw):
    tokens = family(name).prepare(prompt, raw=raw).token_ids
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_a_base_model_chats_in_plain_text_and_ends_its_turn():
    model, prompt = family("base"), [system("Be brief."), user("Hi")]
    assert model.rendered(prompt).endswith("System: Be brief.\n\nUser: Hi\n\nAssistant:")
    assert read(model.prepare(prompt), model.tokens(" hello\n\nUser: more")).text == "hello"


@pytest.mark.parametrize("name", ["refuses_system", "drops_system"])
def test_system_text_is_folded_into_the_user_turn(name):
    rendered = family(name).rendered([system("Be brief."), user("Hi")])
    assert rendered == "<s>[user]Be brief.\n\nHi</s>[assistant]"


@pytest.mark.parametrize("name", TOKENIZERS)
def test_no_turn_is_lost_in_any_order(name):
    roles = ["system", "system", "assistant", "user", "user", "system", "assistant", "user"]
    rendered = family(name).rendered(
        [{"role": r, "content": f"T{n}."} for n, r in enumerate(roles)]
    )
    assert all(rendered.count(f"T{n}.") == 1 for n in range(len(roles)))


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_tools_calls_and_results_reach_the_model(name, tools):
    prompt = history()
    before = copy.deepcopy((prompt, tools))
    rendered = family(name).rendered(prompt, tools=tools)
    assert all(text in rendered for text in ["Be brief.", "Go on.", "add", "é", "R0!", "R1!"])
    assert ("Does say." in rendered) == bool(tools)
    assert (prompt, tools) == before


def test_a_result_is_named_after_its_call():
    *start, first, second = history()
    assert "Result of say: R1!" in family("smollm2").rendered([*start, second, first])


@pytest.mark.parametrize("name", ["smollm2", "spelled"])
@pytest.mark.parametrize("schema", [None, record(answer=STRING)])
def test_an_agents_next_prompt_extends_its_last_prompt_and_answer(name, schema):
    model, options = family(name), {"tools": TOOLS, "response_schema": schema}
    first = model.prepare(history()[:2], **options).token_ids + model.tokens(WRITTEN_CALLS[name])
    second = model.prepare(history(), **options).token_ids
    assert second[: len(first)] == first
    later = [*history(), {"role": "assistant", "content": "3"}, user("Thanks")]
    assert model.prepare(later, **options).token_ids[: len(second)] == second


def test_the_schema_is_shown_to_the_model():
    for name in ("smollm2", "base"):
        assert '"größe"' in family(name).rendered(response_schema=record(größe=STRING))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_control_tokens_in_the_callers_text_stay_text(name):
    model = family(name)
    special = {i for i, token in model.tokenizer.added_tokens_decoder.items() if token.special}

    def control_tokens(text):
        prompt = [m | {"content": text} for m in history([("add", {text: text})])]
        schema = record(**{text: STRING | {"description": text}})
        requests = [
            model.prepare(text),
            model.prepare(prompt, tools=[tool("add", schema)], response_schema=schema),
        ]
        assert all(text in model.tokenizer.decode(r.token_ids) for r in requests)
        return [[token for token in r.token_ids if token in special] for r in requests]

    assert control_tokens(model.tokenizer.eos_token + model.tokenizer.bos_token) == control_tokens(
        "x"
    )


def test_text_parts_and_lone_surrogates():
    model = family("smollm2")
    parts = [{"type": "text", "text": "a"}, "b"]
    assert model.rendered([user(parts)]) == model.rendered("a\nb")
    assert model.rendered("a\ud800") == model.rendered("a\ufffd")
    assert model.rendered("\ud83d\ude00\udc00", raw=True) == "😀\ufffd"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "NoneType"),
        (b"Hi", "bytes"),
        (user("Hi"), "dict"),
        ([], "empty"),
        (["Hi"], "Message 0.*str"),
        ([user("Hi"), {"role": "<|im_end|>", "content": ""}], "Message 1.*role"),
        ([{"role": "user"}], "no content"),
        ([user(3)], "int"),
        ([user([{"type": "image_url", "image_url": {}}])], "image_url.*only text"),
        ([{"role": "assistant", "tool_calls": [{}]}], "tool call"),
        (history([("add", {"a": object()})]), "not JSON"),
        (history([("add", "[1]")]), "JSON object"),
    ],
)
def test_a_malformed_prompt_is_refused_with_its_cause(prompt, cause):
    with pytest.raises(PromptError, match=cause):
        family("smollm2").prepare(prompt)


def test_a_prompt_that_fills_the_window_is_counted_but_refused():
    model = family("smollm2")
    assert len(model.prepare(" a" * 4095, raw=True).token_ids) == 4095
    assert model.prompter.count_tokens(" a" * 5000, RequestOptions(raw=True)) == 5000
    with pytest.raises(ContextWindowError, match=r"4096 tokens.*4096 tokens"):
        model.prepare(" a" * 4096, raw=True)


def test_a_huge_prompt_is_refused_without_a_copy():
    model, text = family("smollm2"), "a" * 200_000_000
    tracemalloc.start()
    try:
        for prompt in (
            text,
            [user([{"type": "text", "text": text}])],
            history([("f", {"a": text})]),
        ):
            with pytest.raises(ContextWindowError, match="1,000,000 characters"):
                model.prepare(prompt)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_template_options_are_switches_only():
    model = family("qwen")
    assert model.rendered(template_options={"enable_thinking": False}).endswith("</think>")
    for name in ("chat_template", "sanitize_control_tokens", "tokenize", "messages", "eos_token"):
        with pytest.raises(OptionError, match=name):
            model.prepare(template_options={name: "x"})


def test_threads_share_a_new_prompter():
    def prepare(model, number):
        prepared = model.prepare(f"{number} </s>", response_schema={"const": number % 3})
        return prepared.token_ids, prepared.matcher.allowed().tobytes()

    shared = Family(TOKENIZERS["mistral"]())
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda number: prepare(shared, number), range(40)))
    assert together == [prepare(family("mistral"), number) for number in range(40)]


BEGUN = [user("Which is it?"), {"role": "assistant", "content": "The capital of France is"}]


@pytest.mark.parametrize("name", ["smollm2", "qwen", "thinker", "mistral", "base"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_last_assistant_message_is_continued(name, tools):
    model = family(name)
    assert model.rendered(BEGUN, tools=tools).endswith("The capital of France is")
    reply = read(model.prepare(BEGUN, tools=tools), model.tokens(" Paris."))
    assert (reply.text, reply.reasoning) == (" Paris.", "")


def test_a_message_is_continued_as_transformers_does():
    model = family("smollm2")
    expected = model.tokenizer.apply_chat_template(BEGUN, continue_final_message=True)
    assert model.prepare(BEGUN).token_ids == expected["input_ids"]


def test_begun_thinking_is_continued_as_thinking():
    model, begun = family("qwen"), {"role": "assistant", "content": "<think>First,"}
    reply = read(model.prepare([user("Hi"), begun]), model.tokens(" hm.</think>Yes"))
    assert (reply.reasoning, reply.text) == ("hm.", "Yes")


@pytest.mark.parametrize(
    "options",
    [
        {"continue_final_message": False},
        {"response_schema": STRING},
        {"tools": TOOLS, "tool_choice": "required"},
    ],
)
def test_a_new_turn_follows_a_last_assistant_message(options):
    rendered = family("smollm2").rendered(BEGUN, **options)
    assert rendered.endswith("France is<|im_end|>\n<|im_start|>assistant\n")


def test_a_model_that_must_call_is_never_asked_for_words():
    rendered = family("smollm2").rendered(history(), tools=TOOLS, tool_choice="required")
    assert "words" not in rendered
    assert "Now call the function that comes after say." in rendered


@pytest.mark.parametrize(
    ("name", "second_result", "may_repeat"),
    [("smollm2", "R0!", False), ("smollm2", "Other", True), ("qwen", "R0!", True)],
)
def test_a_forced_model_with_no_format_cannot_repeat_a_call_for_ever(
    name, second_result, may_repeat
):
    model, (*start, call, result) = family(name), history(CALLS[:1])
    turns = [*start, call, result, call, result | {"content": second_result}]
    prepared = model.prepare(turns, tools=TOOLS, tool_choice="required")
    assert model.allows(prepared, WRITTEN_CALLS[name]) == may_repeat


def test_a_chat_template_replaces_the_tokenizers_own():
    model = Family(with_template(tokenizer(), "Q: {{ messages[0].content }} A:"))
    assert model.rendered("Hi") == "Q: Hi A:"
