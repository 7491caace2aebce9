from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prompting.families import (
    CALLS,
    TOOLS,
    WRITTEN_CALLS,
    Family,
    byte_level,
    calls_of,
    chatml,
    family,
    parse,
    read,
    tool,
)
from tests.schemas import INTEGER, record

XML_CALLS = (
    "<tool_call><invoke=add><parameter=a>1</parameter><parameter=b>2</parameter></invoke>"
    '</tool_call>\n<tool_call><invoke=say><parameter=text>é }"</tool_call></parameter>'
    "</invoke></tool_call>"
)
WRITTEN = WRITTEN_CALLS | {"xml": XML_CALLS}
FRAGMENTS = [
    *WRITTEN.values(),
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"],
    *['{"name": "add"', ', "parameters": {}', "<invoke=add>", "</invoke>"],
    *'<[]{}"\\,; \né',
]


def summary(reply):
    invalid = [(call.name, call.text, call.error) for call in reply.invalid_tool_calls]
    return reply.text, reply.reasoning, calls_of(reply), invalid


@pytest.mark.parametrize("name", [*WRITTEN, "thinker"])
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8), st.lists(st.integers(0, 300)), st.booleans()
)
def test_any_chunking_gives_the_same_reply(name, fragments, cuts, json_answer):
    schema = {"type": "object"} if json_answer else None
    prepared, text = family(name).prepare(tools=TOOLS, response_schema=schema), "".join(fragments)
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    whole = summary(parse(prepared, text))
    assert summary(parse(prepared, *pieces)) == whole
    assert summary(parse(prepared, *text)) == whole


@given(st.text("<think \n/a{"), st.sampled_from([None, TOOLS]))
def test_text_with_no_marker_is_unchanged(text, tools):
    assert summary(parse(family("qwen").prepare(tools=tools), *text)) == (text, "", [], [])


@pytest.mark.parametrize("name", WRITTEN)
def test_parallel_calls_from_tokens(name):
    model = family(name)
    reply = read(model.prepare(tools=TOOLS), model.tokens(WRITTEN[name]))
    assert summary(reply) == ("", "", CALLS, [])
    assert len({call.id for call in reply.tool_calls}) == 2


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_is_sent_before_the_reply_ends(name):
    start = WRITTEN[name][: WRITTEN[name].index("é")]
    assert calls_of(family(name).prepare(tools=TOOLS).parser.feed(start)) == CALLS[:1]


@pytest.mark.parametrize("name", ["smollm2", "qwen", "mistral", "mistral_named", "xml"])
def test_thinking_and_text_around_calls_are_kept(name):
    text = f"<think>\nHm.\n</think>\n\nOne moment.\n{WRITTEN[name]}Done."
    reply = parse(family(name).prepare(tools=TOOLS), text)
    assert (reply.text.split(), reply.reasoning) == (["One", "moment.", "Done."], "Hm.")
    assert calls_of(reply) == CALLS


@pytest.mark.parametrize("name", WRITTEN)
def test_cut_off_and_unknown_calls_are_invalid(name):
    prepared, text = family(name).prepare(tools=TOOLS), WRITTEN[name]
    reply = parse(prepared, text[: text.index("é")])
    assert calls_of(reply) == CALLS[:1]
    assert ["cut off" in call.error for call in reply.invalid_tool_calls] == [True]
    reply = parse(prepared, text.replace("add", "sub"))
    assert calls_of(reply) == CALLS[1:]
    assert [call.name for call in reply.invalid_tool_calls] == ["sub"]


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "add", "arguments": {a}}',
        '{"name": "add", "arguments": 3}',
        "add(1, 2)",
        "{}",
        "{",
    ],
)
def test_a_malformed_call_is_invalid_and_the_reply_goes_on(call):
    reply = parse(family("qwen").prepare(tools=TOOLS), f"<tool_call>{call}</tool_call> Sorry.")
    assert (reply.text, reply.tool_calls) == ("Sorry.", [])
    assert [invalid.text for invalid in reply.invalid_tool_calls] == [call]


def test_an_empty_list_is_no_call():
    reply = parse(family("smollm2").prepare(tools=TOOLS), "<tool_call>[]</tool_call>\nHello!")
    assert summary(reply) == ("Hello!", "", [], [])


@pytest.mark.parametrize("name", ["smollm2", "llama", "mistral"])
def test_a_json_answer_is_never_taken_for_a_call(name):
    text = '{"name": "add", "note": "<tool_call> [TOOL_CALLS] <think>"}'
    prepared = family(name).prepare(tools=TOOLS, response_schema={"type": "object"})
    assert summary(parse(prepared, *text)) == (text, "", [], [])


def test_thinking_that_the_prompt_opened_or_that_never_ends():
    prepared = family("thinker").prepare()
    assert summary(parse(prepared, "Hm.\n</think>\n\nYes")) == ("Yes", "Hm.", [], [])
    assert summary(parse(prepared, "Hm, </th")) == ("", "Hm, </th", [], [])


def test_a_response_template_whose_calls_end_with_an_eos():
    call = "<call={{ c.function.name }}>{{ c.function.arguments | tojson }}"
    fields = {
        "content": {},
        "tool_calls": {
            "open_pattern": r"<call=(?P<name>\w+)>",
            "close": ["<|im_end|>", "</call>"],
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    }
    model = Family(byte_level(chatml(call), response={"start_anchor": "t\n", "fields": fields}))
    prepared = model.prepare(tools=TOOLS)
    reply = parse(prepared, '<call=add>{oops</call>So<call=add>{"a": 1, "b": 2}')
    assert (reply.text, calls_of(reply)) == ("So", CALLS[:1])
    assert [call.text for call in reply.invalid_tool_calls] == ["{oops"]
    assert len(parse(prepared, '<call=add>{"a": 1').invalid_tool_calls) == 1


def xml_call(**arguments):
    values = "".join(f"<parameter={name}>{text}</parameter>" for name, text in arguments.items())
    return f"<tool_call><invoke=add>{values}</invoke></tool_call>"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"a": "one", "b": 2}, "$.a: 'one' is not of type 'integer'"),
        ({"a": 1}, "'b' is a required"),
    ],
)
def test_a_response_templates_call_that_breaks_its_schema_is_invalid(arguments, cause):
    reply = parse(family("xml").prepare(tools=TOOLS), xml_call(**arguments) + xml_call(a=1, b=2))
    assert calls_of(reply) == CALLS[:1]
    assert [(call.name, cause in call.error) for call in reply.invalid_tool_calls] == [
        ("add", True)
    ]


def test_a_response_templates_values_are_cast_behind_a_reference():
    schema = record(a={"$ref": "#/$defs/Point"}) | {"$defs": {"Point": record(x=INTEGER)}}
    reply = parse(family("xml").prepare(tools=[tool("add", schema)]), xml_call(a='{"x": 1}'))
    assert calls_of(reply) == [("add", {"a": {"x": 1}})]


def test_a_reference_outside_the_schema_is_not_followed(tmp_path):
    (outside := tmp_path / "schema.json").write_text("{}")
    prepared = family("xml").prepare(tools=[tool("add", record(a={"$ref": outside.as_uri()}))])
    (invalid,) = parse(prepared, xml_call(a=1)).invalid_tool_calls
    assert "cannot be checked" in invalid.error


def test_a_response_template_gives_one_call_if_parallel_calls_are_off():
    reply = parse(family("xml").prepare(tools=TOOLS, parallel_tool_calls=False), XML_CALLS)
    assert calls_of(reply) == CALLS[:1]
    assert [call.name for call in reply.invalid_tool_calls] == ["say"]
