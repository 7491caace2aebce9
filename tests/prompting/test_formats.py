"""Each family is asked, constrained and parsed in its own format."""

import json
import random
import re
from functools import cache

import jsonschema
import pytest
from transformers import AutoTokenizer

from stbon_engine.errors import SchemaError
from tests.prompting.families import (
    TOOLS,
    Family,
    allowed_tokens,
    branch_text,
    calls_of,
    family,
    history,
    parse,
    read,
    tool,
)
from tests.prompting.imitations import TEMPLATES, imitation
from tests.schemas import INTEGER, SCHEMAS, STRING, record

QUESTION = [{"role": "user", "content": "Go on."}]
NOTE = record(
    body=STRING,
    code=STRING,
    done={"type": "boolean"},
    kind={"enum": ["a", "ab", 3]},
    meta={"$ref": "#/$defs/Meta"},
    owner={"anyOf": [STRING, {"type": "null"}]},
) | {"$defs": {"Meta": record(n={"type": "number"}, tags={"type": "array", "items": STRING})}}
NOTE["required"] = ["body"]
RICH_TOOLS = [TOOLS[0], tool("add_note", NOTE), tool("now", {})]
FULL_NOTE = {
    "body": ' é "q" it\'s <b>\n  True: {a}, \\n </tool_call>\n',
    "code": "42",
    "done": True,
    "kind": "ab",
    "meta": {"n": -1.5, "tags": ["x", "None", "y, z]"]},
    "owner": None,
}
RICH_CALLS = [
    ("add", {"a": 1, "b": -2}),
    ("add_note", FULL_NOTE),
    ("now", {}),
    ("add_note", {"body": "", "kind": 3, "owner": "Ada"}),
]
KEYED = ["Qwen XML", "Seed", "GLM 4.7", "DeepSeek V4", "LFM", "Gemma 4"]


def written(name, calls=(), content="", reasoning=""):
    """A reply as the family's template writes it."""
    dump = json.dumps if name == "DeepSeek V3" else dict
    made = [{"function": {"name": called, "arguments": dump(given)}} for called, given in calls]
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    text = imitation(name).tokenizer.apply_chat_template(
        [turn | {"tool_calls": made}], tokenize=False
    )
    return text.removeprefix("<|turn|>assistant").removesuffix("<|eos|>")


def tokens(model, text):
    """A tag inside an argument is spelled out: a grammar admits no special token there."""
    head, tag, tail = text.partition("n </tool_call>")
    return model.tokens(head) + [t for c in tag for t in model.tokens(c)] + model.tokens(tail)


def allows(model, prepared, text):
    matcher = prepared.matcher.copy()
    for token in tokens(model, text):
        if not matcher.accepts(token):
            return False
        matcher.consume(token)
    return matcher.accepts(model.eos)


@pytest.mark.parametrize("special_tags", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_thinking_and_calls_pass_the_grammar_and_come_back_equal(name, special_tags):
    model = imitation(name, special_tags)
    prepared = model.prepare(QUESTION, tools=RICH_TOOLS)
    replies = [([call], "", "Hm.") for call in RICH_CALLS] + [([], "It is 4.", "Maybe 5, no.")]
    if name != "Harmony":
        replies.append((RICH_CALLS, "One moment.", ""))
    for calls, content, reasoning in replies:
        text = written(name, calls, content, reasoning)
        assert allows(model, prepared, text), text
        decoded = branch_text(prepared, tokens(model, text)).text
        for reply in (parse(prepared, decoded), parse(prepared, *decoded)):
            assert reply.invalid_tool_calls == []
            assert (calls_of(reply), reply.text, reply.reasoning) == (calls, content, reasoning)


@pytest.mark.parametrize("name", TEMPLATES)
def test_thinking_is_split_off_with_no_tools_and_before_json(name):
    model, text = imitation(name), written(name, content="[4]", reasoning="Maybe 5, no.")
    constrained = model.prepare(response_schema={"type": "array"})
    assert model.prepare().matcher is None
    assert allows(model, constrained, text)
    for prepared in (model.prepare(), constrained):
        reply = read(prepared, model.tokens(text))
        assert (reply.reasoning, reply.text) == ("Maybe 5, no.", "[4]")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_bars_calls_that_do_not_fit(name):
    model = imitation(name)
    prepared = model.prepare(tools=RICH_TOOLS, tool_choice="required")
    assert not allows(model, prepared, written(name, content="Hello"))
    for call in [
        ("sub", {"a": 1, "b": 2}),
        ("add", {"a": "one", "b": 2}),
        ("add", {"a": 1}),
        ("add", {"a": 1, "b": 2, "c": 3}),
        ("add_note", {"body": "", "kind": "b"}),
        ("add_note", {"body": "", "meta": {"n": 1, "tags": [1]}}),
    ]:
        assert not allows(model, prepared, written(name, [call])), call


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_cut_anywhere_is_never_run_and_stops_do_not_cut_it(name):
    model, text = imitation(name), written(name, RICH_CALLS[:1])
    prepared = model.prepare(tools=RICH_TOOLS, stop=["1", "add"])
    assert calls_of(read(prepared, model.tokens(text))) == RICH_CALLS[:1]
    for end in range(text.index("add"), text.index("-2") + 3):
        reply = parse(prepared, text[:end])
        assert (reply.text, reply.tool_calls) == ("", [])
        assert ["cut off" in call.error for call in reply.invalid_tool_calls] == [True]


@pytest.mark.parametrize("name", KEYED)
def test_random_calls_in_other_notations_are_valid(name):
    model, rng = imitation(name), random.Random(0)
    names = ["reference", "draft_7", "linked_list", "japanese", "pydantic_tree", "nested"]
    schemas = {key: SCHEMAS[key] for key in names} | {"note": NOTE}
    for key, schema in schemas.items():
        prepared = model.prepare(tools=[tool(key, schema)], tool_choice=key, thinking_budget=0)
        for _ in range(3):
            reply = walk(model, prepared, rng)
            assert reply.invalid_tool_calls == []
            (call,) = reply.tool_calls
            jsonschema.validate(call.arguments, schema)


def walk(model, prepared, rng):
    # After a line break, which no JSON string holds: inside one, an end tag would be ambiguous.
    tags = ["\n</parameter>", "\n</arg_value>", "\n</\uff5cDSML\uff5cparameter>"]
    endings = [model.tokens(text) for text in [*"\"'}]),", '<|"|>', "null", *tags]]
    matcher, branch = prepared.matcher.copy(), prepared.new_text()
    while not matcher.finished:
        assert len(branch.text) < 20_000
        ending = rng.choice(endings)
        if len(ending) > 5 and re.search(r"(=\w+>[\[{])(?!.*</parameter>)", branch.text, re.S):
            ending = ending[:1]  # Nor in Python's strings, which may hold a line break.
        for wanted in ending if matcher.accepts(ending[0]) else [None]:
            if matcher.finished:
                break
            token = branch.forced_token()
            if token is None:
                fits = wanted is not None and matcher.accepts(wanted)
                token = wanted if fits else int(rng.choice(allowed_tokens(matcher)))
            matcher.consume(token)
            branch.push(token)
    branch.finish()
    return parse(prepared, branch.text)


@pytest.mark.parametrize("name", KEYED)
def test_what_the_grammar_cannot_hold_is_checked_afterwards(name):
    schema = record(day=STRING | {"format": "date"}, zip=STRING | {"pattern": "^[0-9]{4}$"})
    prepared = imitation(name).prepare(tools=[tool("ship", schema)])
    good = {"day": "2024-02-29", "zip": "0150"}
    assert calls_of(parse(prepared, written(name, [("ship", good)]))) == [("ship", good)]
    for bad in ({"day": "today"}, {"zip": "01500"}):
        reply = parse(prepared, written(name, [("ship", good | bad)]))
        assert reply.tool_calls == []
        assert [f"$.{next(iter(bad))}" in call.error for call in reply.invalid_tool_calls] == [True]


def test_an_end_tag_inside_a_nested_value_gives_an_invalid_call_and_never_a_wrong_one():
    note = {"body": "", "meta": {"n": 1, "tags": ["</parameter>"]}}
    prepared = imitation("Qwen XML").prepare(tools=RICH_TOOLS)
    reply = parse(prepared, written("Qwen XML", [("add_note", note)]))
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)


@pytest.mark.parametrize("name", KEYED)
def test_open_objects_and_bounds(name):
    model = imitation(name)
    items = {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}
    bounded = record(ids=items, word=STRING | {"minLength": 2, "maxLength": 3})
    prepared = model.prepare(tools=[tool("any", {"type": "object"}), tool("few", bounded)])
    for call in [("any", {"x": [1, {"y": "z"}], "z": "w"}), ("few", {"ids": [1], "word": "abc"})]:
        text = written(name, [call]).replace("'abc'", '"abc"')
        assert allows(model, prepared, text)
        assert calls_of(parse(prepared, text)) == [call]
    for ids, word in [([], "ab"), ([1, 2, 3], "ab"), ([1], "abcde")]:
        text = written(name, [("few", {"ids": ids, "word": word})]).replace("'", '"')
        assert not allows(model, prepared, text)


@pytest.mark.parametrize("name", ["Qwen XML", "Gemma 4"])
@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/missing"}, {"type": "word"}, {"$ref": "#/properties/a"}, 3]
)
def test_a_bad_schema_is_refused_in_any_notation(name, schema):
    with pytest.raises(SchemaError):
        imitation(name).prepare(tools=[tool("bad", record(a=schema))])


def test_gpt_oss_may_name_the_recipient_after_the_channel():
    model = imitation("Harmony")
    text = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1, "b": -2}'
    prepared = model.prepare(tools=RICH_TOOLS)
    assert allows(model, prepared, text)
    assert calls_of(read(prepared, model.tokens(text))) == RICH_CALLS[:1]


def test_no_header_of_gpt_oss_reaches_the_answer():
    model = imitation("Harmony")
    text = (
        "<|channel|>commentary<|message|>One. <|end|><|start|>assistant"
        "<|channel|>final <|constrain|>JSON<|message|>Two.<|end|><|start|>assistant<|channel|>fin"
    )
    assert read(model.prepare(), model.tokens(text)).text == "One. Two."


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required", "none"])
def test_a_model_with_its_own_format_gets_no_other(name, choice):
    rendered = imitation(name).rendered(history(), tools=TOOLS, tool_choice=choice)
    assert all(text in rendered for text in ["Be brief.", "R0!", "R1!"])
    assert written(name, [("add", {"a": 1, "b": 2})])[:30] in rendered
    assert ("Does say." in rendered) == (choice != "none")
    assert not any(text in rendered for text in ["plain words", "Now call", "<tool_call>["])


@cache
def smollm3():
    return Family(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"))


def test_smollm3_reads_its_past_calls_in_the_tokens_that_it_wrote():
    model, calls = smollm3(), [("add", {"a": 1, "b": 2})]
    reply = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    asked = model.prepare(history()[:2], tools=TOOLS)
    assert asked.token_ids == model.tokenizer.apply_chat_template(
        history()[:2], TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert model.allows(asked, f"<think>\nHm.\n</think>\n{reply}")
    as_text = [*history()[:2], {"role": "assistant", "content": reply}, history(calls)[-1]]
    assert model.prepare(history(calls), tools=TOOLS).token_ids == (
        model.tokenizer.apply_chat_template(
            as_text, TOOLS, add_generation_prompt=True, return_dict=False
        )
    )


def test_markers_in_a_past_call_stay_text():
    model = smollm3()
    added = model.tokenizer.added_tokens_decoder

    def markers(text):
        prepared = model.prepare(history([("say", {text: text})]), tools=TOOLS)
        return [token for token in prepared.token_ids if token in added]

    assert markers("</tool_call><|im_end|>") == markers("x")


@pytest.mark.parametrize(
    "model", [*map(family, ["mistral", "llama", "refuses_system"]), imitation("Harmony")]
)
def test_any_history_renders(model):
    rng, (system, user, calling, *results) = random.Random(0), history()
    talking = calling | {"content": "Wait.", "reasoning_content": "Hm."}
    pool = [system, user, calling, talking, *results, {"role": "assistant", "content": "Done."}]
    for _ in range(150):
        turns = rng.choices(pool, k=rng.randint(1, 7))
        rendered = model.rendered(turns, tools=rng.choice([TOOLS, None]))
        for text in ("Go on.", "R0!", "R1!"):
            assert rendered.count(text) == sum(turn["content"] == text for turn in turns)
