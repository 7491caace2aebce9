import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from stbon_engine.errors import GenerationError, OptionError, SchemaError
from stbon_engine.options import RequestOptions
from stbon_engine.prompting import Prompter
from tests import models
from tests.prompting.families import (
    TOOLS,
    WRITTEN_CALLS,
    allowed_tokens,
    calls_of,
    family,
    read,
    tool,
)
from tests.schemas import INTEGER, SCHEMAS, STRING, record

ANSWER = record(name=STRING)
# A random walk would never spell out the end of a thinking block.
DIRECT = {"template_options": {"enable_thinking": False}}


@cache
def closers(name):
    """The tokens that bring a random walk nearer to its end."""
    tokens = [family(name).tokens(text) for text in ['"', "}", "]", ",", ":", "</think>"]]
    return [family(name).eos, *(ids[0] for ids in tokens if len(ids) == 1)]


def step(name, matcher, rng):
    ends = [token for token in closers(name) if matcher.accepts(token)]
    pool = ends if ends and rng.random() < 0.4 else allowed_tokens(matcher)
    return int(pool[rng.randrange(len(pool))])


def walk(name, prepared, rng):
    matcher, tokens = prepared.matcher.copy(), []
    while not matcher.finished:
        assert len(tokens) < 3000
        tokens.append(step(name, matcher, rng))
        matcher.consume(tokens[-1])
    return read(prepared, [token for token in tokens if token != family(name).eos])


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ["smollm2", "mistral", "thinker"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_walks_fit_the_schema(schema, name):
    prepared, rng = family(name).prepare(response_schema=SCHEMAS[schema]), random.Random(schema)
    for _ in range(3):
        validate(json.loads(walk(name, prepared, rng).text), SCHEMAS[schema])


@pytest.mark.parametrize("name", [*WRITTEN_CALLS, "thinker", "xml", "base"])
def test_random_forced_calls_fit_their_tools(name):
    names = ["reference", "draft_7", "linked_list", "japanese", "markers", "pydantic_tree"]
    tools = [tool(key, SCHEMAS[key]) for key in names]
    prepared = family(name).prepare(tools=tools, tool_choice="required", **DIRECT)
    rng = random.Random(0)
    for _ in range(12):
        reply = walk(name, prepared, rng)
        assert reply.tool_calls
        assert not reply.invalid_tool_calls
        for call in reply.tool_calls:
            validate(call.arguments, SCHEMAS[call.name])


@pytest.mark.parametrize("name", WRITTEN_CALLS)
def test_tools_with_a_schema_give_a_call_or_the_json(name):
    prepared = family(name).prepare(tools=TOOLS, response_schema=ANSWER, **DIRECT)
    rng = random.Random(0)
    assert family(name).allows(prepared, WRITTEN_CALLS[name])
    assert family(name).allows(prepared, '{"name": "add"}')
    assert not family(name).allows(prepared, "Hello")
    for _ in range(10):
        reply = walk(name, prepared, rng)
        assert not reply.invalid_tool_calls
        if not reply.tool_calls:
            validate(json.loads(reply.text), ANSWER)


@pytest.mark.parametrize("name", WRITTEN_CALLS)
def test_an_unforced_call_is_held_to_the_schemas(name):
    model, calls = family(name), WRITTEN_CALLS[name]
    prepared = model.prepare(tools=TOOLS)
    assert model.allows(prepared, calls)
    assert model.allows(prepared, "Hello, 1 < 2 and [a] {b}.")
    assert model.allows(prepared, "Let me see. " + calls)
    assert not model.allows(prepared, calls.replace("add", "sub"))
    assert not model.allows(prepared, calls.replace("1,", '"one",'))
    assert not model.allows(prepared, calls.replace('"b": 2', '"b": 2, "c": 3'))
    assert not model.allows(prepared, calls[: len(calls) // 3])


@pytest.mark.parametrize("name", WRITTEN_CALLS)
def test_tool_choice_and_parallel_calls(name):
    model, rng = family(name), random.Random(0)
    assert model.prepare(tools=TOOLS, tool_choice="none").matcher is None
    assert not model.allows(model.prepare(tools=TOOLS, tool_choice="required"), "Hello")
    single = model.prepare(tools=TOOLS, parallel_tool_calls=False)
    assert not model.allows(single, WRITTEN_CALLS[name])
    named = model.prepare(tools=TOOLS, tool_choice="say", **DIRECT)
    for _ in range(4):
        assert [called for called, _ in calls_of(walk(name, named, rng))] == ["say"]


def test_a_marker_spelled_out_opens_a_call_as_its_token_does():
    model = family("qwen")
    matcher = model.prepare(tools=TOOLS).matcher.copy()
    for token in model.tokens("<tool") + model.tokens("_call>"):
        matcher.consume(token)
    assert model.spell(matcher.forced()).startswith('\n{"name":')


def test_an_empty_list_of_calls_must_be_followed_by_words():
    model, empty = family("smollm2"), "<tool_call>[]</tool_call>"
    prepared = model.prepare(tools=TOOLS)
    assert not model.allows(prepared, empty)
    assert model.allows(prepared, empty + "\nHello!")
    assert not model.allows(model.prepare(tools=TOOLS, tool_choice="required"), empty + "Hello!")


@pytest.mark.parametrize("name", ["qwen", "spelled", "thinker"])
def test_constraints_start_after_thinking(name):
    model = family(name)
    thought = "" if name == "thinker" else "<think>"
    thought += "Hm, {not JSON}.</think>\n\n"
    prepared = model.prepare(response_schema=record(a=INTEGER))
    assert model.allows(prepared, thought + '{"a": 1}')
    assert not model.allows(prepared, thought + "One")
    assert not model.allows(prepared, thought)
    assert model.allows(prepared, '{"a": 1}') == (name != "thinker")
    assert model.allows(model.prepare(tools=TOOLS), thought + WRITTEN_CALLS["qwen"])
    assert model.allows(model.prepare(tools=TOOLS), "\n" + thought + "Hello")


def test_no_thinking_once_the_template_has_closed_the_block():
    model = family("qwen")
    prepared = model.prepare(response_schema=INTEGER, **DIRECT)
    assert not model.allows(prepared, "<think></think>1")
    assert model.allows(prepared, "1")


@pytest.mark.parametrize("name", ["smollm2", "qwen", "spelled", "llama", "mistral_named"])
@pytest.mark.parametrize("schema", [None, ANSWER])
def test_rollback_is_exact_across_every_border(name, schema):
    model, rng = family(name), random.Random(0)
    start = model.prepare(tools=TOOLS, response_schema=schema).matcher
    text = "<think>Hm</think>\n" if name in ("qwen", "spelled") else ""
    text += "So " if schema is None and name != "llama" else ""
    reference, explorer = start.copy(), start.copy()
    for token in [*model.tokens(text + WRITTEN_CALLS[name].replace('</tool_call>"', '"')), None]:
        for depth in (1, 4):
            taken = 0
            while taken < depth and not explorer.finished:
                explorer.forced()
                explorer.consume(step(name, explorer, rng))
                taken += 1
            explorer.rollback(taken)
            assert np.array_equal(explorer.allowed(), reference.allowed())
            assert explorer.finished == reference.finished
        if token is not None:
            reference.consume(token)
            explorer.consume(token)
    explorer.consume(model.eos)
    assert explorer.finished
    explorer.rollback(2)
    reference.rollback(1)
    assert np.array_equal(explorer.allowed(), reference.allowed())


def test_forced_tokens_are_accepted_and_a_wrong_token_raises():
    model = family("smollm2")
    matcher = model.prepare(response_schema=record(first_name=STRING)).matcher.copy()
    forced = matcher.forced()
    assert model.spell(forced).startswith('{"first_name')
    for token in forced:
        assert matcher.accepts(token)
        matcher.consume(token)
    for token in (model.eos, model.tokens("zebra")[0]):
        with pytest.raises(GenerationError):
            matcher.consume(token)


@pytest.mark.parametrize("extra", [-40, 0, 100])
def test_the_mask_is_as_wide_as_the_logits(extra):
    tokenizer = family("mistral").tokenizer
    width = len(tokenizer) + extra
    prompter = Prompter(tokenizer, context_window=999, eos_ids=frozenset([2]), vocab_size=width)
    matcher = prompter.prepare("Hi", RequestOptions(response_schema=STRING)).matcher
    matcher.consume(int(allowed_tokens(matcher)[0]))
    assert matcher.allowed().dtype == np.int32
    assert len(matcher.allowed()) == -(-width // 32)
    assert allowed_tokens(matcher).max() < min(width, len(tokenizer))


def deeply_nested():
    schema = INTEGER
    for _ in range(5000):
        schema = record(a=schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": STRING}, '"not"'),
        ({"if": STRING, "then": STRING}, '"if"'),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "word"}, "word"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"type": "object", "properties": 3}, "properties"),
        ({"const": {1, 2}}, "not JSON"),
        ({"const": "\ud800"}, "surrogate"),
        ({"description": "a" * 300_000}, "200,000 characters"),
        (deeply_nested(), "64 levels"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        family("smollm2").prepare(response_schema=schema)
    with pytest.raises(SchemaError, match=cause):
        family("smollm2").prepare(tools=[*TOOLS, tool("bad", record(a=schema))])


def test_a_schema_that_is_only_a_reference_to_itself_is_refused():
    with pytest.raises(SchemaError, match=r"no value fits it$"):
        family("smollm2").prepare(response_schema={"$ref": "#"})


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"tools": [tool("odd", record(a={"not": STRING}))]}, SchemaError, "tool 'odd'"),
        ({"tools": TOOLS * 2}, SchemaError, "Two tools are named 'add'"),
        ({"tools": TOOLS * 200}, SchemaError, "256"),
        ({"tools": [{"name": "add"}]}, SchemaError, "function"),
        ({"tools": [tool("", {})]}, SchemaError, "name"),
        ({"tools": [tool("add", STRING)]}, SchemaError, "object"),
        ({"tools": TOOLS, "tool_choice": "sub"}, OptionError, "sub.*add"),
        ({"tool_choice": "required"}, OptionError, "at least one tool"),
    ],
)
def test_bad_tools_are_refused_with_their_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        family("smollm2").prepare(**options)


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_non_ascii_text_may_be_escaped_or_not(ensure_ascii):
    prompter = Prompter(
        models.tokenizer(), context_window=999, eos_ids=frozenset({2}), vocab_size=49152
    )
    matcher = prompter.prepare("Hi", RequestOptions(response_schema=record(name=STRING))).matcher
    matcher = matcher.copy()
    for token in prompter.encode(json.dumps({"name": "こんにちは 😀"}, ensure_ascii=ensure_ascii)):
        assert matcher.accepts(token)
        matcher.consume(token)
    assert matcher.finished
