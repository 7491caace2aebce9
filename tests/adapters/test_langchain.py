import json
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from pydantic import BaseModel, field_validator
from transformers import AutoTokenizer

from stbon_engine.errors import OptionError, PromptError
from stbon_integrations import ChatSTBoN, STBoNLLM
from tests.adapters.engines import NO_SYSTEM_ROLE, GatedEngine, calls
from tests.models import SMALL_MODEL

both = pytest.mark.parametrize("make", [STBoNLLM, ChatSTBoN])
ADA = '{"name": "Ada", "age": 36}'


class Person(BaseModel):
    name: str
    age: int


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


def summed(chunks):
    first, *rest = chunks
    return sum(rest, first)


WAYS = {
    "invoke": lambda model, prompt: model.invoke(prompt),
    "invoke-streaming": lambda model, prompt: model.invoke(prompt, stream=True),
    "stream": lambda model, prompt: summed(model.stream(prompt)),
    "events": lambda model, prompt: model.stream_events(prompt, version="v3").output,
}
every_way = pytest.mark.parametrize("ask", WAYS.values(), ids=WAYS)


class Recorder(BaseCallbackHandler):
    def __init__(self):
        self.tokens, self.results, self.metadata = [], [], None

    def on_llm_start(self, serialized, prompts, *, metadata, **kwargs):
        self.metadata = metadata

    def on_llm_new_token(self, token, **kwargs):
        self.tokens.append(token)

    def on_llm_end(self, response, **kwargs):
        self.results.append(response)


@both
async def test_a_chat_prompt_keeps_its_roles(make, scripted):
    engine = scripted("Paris")
    chain = ChatPromptTemplate([("system", "Be brief."), ("human", "{q}")]) | make(engine=engine)
    question = {"q": "Capital?"}
    chain.invoke(question), list(chain.stream(question)), chain.batch([question])
    await chain.ainvoke(question), [chunk async for chunk in chain.astream(question)]
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital?"}]
    assert engine.prompts == [turns] * 5
    assert {result.finish_reason for result in engine.results} == {"stop"}


@both
def test_system_text_is_folded_in_where_the_template_has_no_such_role(make, scripted):
    engine = scripted("Yes", template=NO_SYSTEM_ROLE)
    make(engine=engine).invoke([SystemMessage("Be brief."), HumanMessage("Hi")])
    assert engine.last_prompt().startswith("<|im_start|>user\nBe brief.")


@both
async def test_the_cache_tells_calls_apart(make, scripted):
    engine, cache = scripted("abcdef"), InMemoryCache()
    llm = make(engine=engine, cache=cache)
    for _ in range(2):
        llm.invoke("Hi", max_tokens=1)
        llm.invoke("Hi", max_tokens=100)
        await llm.ainvoke("Hi", max_tokens=2)
        llm.invoke("Hi", stop=["c"])
        make(engine=engine, cache=cache, best_of=2).invoke("Hi", max_tokens=1)
        # These two flatten to the same string.
        llm.invoke([HumanMessage("a\nAI: b")])
        llm.invoke([HumanMessage("a"), AIMessage("b")])
        assert len(engine.prompts) == 7
    other = scripted("other")
    make(engine=other, cache=cache).invoke("Hi", max_tokens=1)
    assert len(other.prompts) == 1


@both
def test_the_cache_never_confuses_two_functions(make, scripted):
    engine = scripted("Yes")
    llm = make(engine=engine, cache=InMemoryCache(), strategy="vote", best_of=2)
    for _ in range(5):  # Each lambda has the name, and often the address, of the one before.
        llm.invoke("Hi", extract_answer=lambda text: text)
        engine.options.clear()
    assert len(engine.prompts) == 5
    same = llm.model_copy(update={"extract_answer": json.dumps})
    same.invoke("Hi"), same.invoke("Hi")
    assert len(engine.prompts) == 6


def test_loading_options_are_in_the_cache_key():
    keys = {ChatSTBoN(model_id=SMALL_MODEL, revision=r)._get_llm_string() for r in (None, "main")}
    assert len(keys) == 2


@both
@pytest.mark.parametrize("streaming", [False, True])
def test_callbacks_get_usage_the_trace_and_the_model_name(make, streaming, engine):
    options = {"best_of": 3, "window": 2, "max_tokens": 6, "seed": 2}
    expected, recorder = engine.generate("Name a fruit.", **options), Recorder()
    llm = make(model_id=SMALL_MODEL, dtype="float32", streaming=streaming, **options)
    with get_usage_metadata_callback() as usage:
        llm.invoke("Name a fruit.", {"callbacks": [recorder]})
    assert usage.usage_metadata[SMALL_MODEL]["input_tokens"] == len(expected.prompt_token_ids)
    assert usage.usage_metadata[SMALL_MODEL]["output_tokens"] == len(expected.token_ids)
    assert "".join(recorder.tokens) == (expected.text if streaming else "")
    assert recorder.metadata["ls_model_name"] == SMALL_MODEL
    metadata = recorder.results[0].generations[0][0].message.response_metadata
    assert metadata["trace"]["votes"] == expected.trace.votes
    assert metadata["trace"]["branches"] == expected.trace.branches
    assert metadata["usage"]["sampled_tokens"] == expected.usage.sampled_tokens
    assert metadata["normalized_finish_reason"] == expected.finish_reason
    json.dumps(metadata, allow_nan=False)


def test_generate_sums_the_usage_of_its_prompts(scripted):
    engine = scripted("Yes")
    result = STBoNLLM(engine=engine).generate(["a", "bb"])
    counts = [g.generation_info["usage"]["prompt_tokens"] for (g,) in result.generations]
    assert counts == [engine.count_tokens("a"), engine.count_tokens("bb")]
    assert result.llm_output["token_usage"]["prompt_tokens"] == sum(counts)


@pytest.mark.timeout(20)
def test_generate_answers_its_chats_together_and_in_order(scripted):
    engine, run_id = GatedEngine(scripted("Yes, no"), 3), uuid4()
    texts = ["a", "bb", "ccc"]
    with get_usage_metadata_callback() as usage:
        result = ChatSTBoN(engine=engine).generate(
            [[HumanMessage(text)] for text in texts], [","], run_id=run_id
        )
    counts = [engine.count_tokens(text) for text in texts]
    answers = [(g.text, g.message.usage_metadata["input_tokens"]) for (g,) in result.generations]
    assert answers == [("Yes", count) for count in counts]
    assert [run.run_id == run_id for run in result.run] == [True, False, False]
    assert [own["input_tokens"] for own in usage.usage_metadata.values()] == [sum(counts)]


@both
async def test_events_stream_the_text(make, scripted):
    events = [event async for event in make(engine=scripted("Hello")).astream_events("Hi")]
    pieces = [e["data"]["chunk"] for e in events if e["event"].endswith("_stream")]
    assert "".join(getattr(piece, "text", piece) for piece in pieces) == "Hello"


@both
def test_a_failing_callback_fails_its_call_alone(make, watched):
    class Failing(BaseCallbackHandler):
        raise_error = True

        def on_llm_new_token(self, token, **kwargs):
            raise RuntimeError("broken callback")

    llm = make(engine=watched, best_of=1, max_tokens=4, streaming=True)
    failure, answer = llm.batch(
        ["a", "b"], [{"callbacks": [Failing()]}, {}], return_exceptions=True
    )
    assert str(failure) == "broken callback"
    assert not isinstance(answer, Exception)
    with pytest.raises(RuntimeError, match="broken callback"):
        llm.invoke("Write a long story.", {"callbacks": [Failing()]}, max_tokens=500)
    assert watched.generations[-1].cancelled


@both
async def test_overflow_is_langchains_error_too(make, scripted):
    llm = make(engine=scripted("Yes", window=64))
    with pytest.raises(ContextOverflowError):
        llm.invoke("word " * 40)
    with pytest.raises(ContextOverflowError):
        await llm.ainvoke("word " * 40)
    with pytest.raises(ContextOverflowError):
        await anext(llm.astream("word " * 40))


@both
def test_token_counts_are_the_models_own(make):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    llm = make(model_id=SMALL_MODEL, dtype="float32")
    assert llm.get_token_ids("12345 häuser") == tokenizer.encode("12345 häuser")
    templated = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_dict=False
    )
    assert llm.get_num_tokens_from_messages([HumanMessage("Hi")]) == len(templated)
    assert llm.get_num_tokens_from_messages([HumanMessage("Hi")], [multiply]) > len(templated)


def test_middleware_can_read_the_profile():
    model = ChatSTBoN(model_id=SMALL_MODEL)
    assert SummarizationMiddleware(model, trigger=("fraction", 0.8))._get_profile_limits() == 8192
    assert "langchain-core" in model.metadata["lc_versions"]


def test_what_cannot_be_carried_is_refused(scripted):
    engine = scripted("Yes")
    image = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    with pytest.raises(PromptError, match="image"):
        ChatSTBoN(engine=engine).invoke([HumanMessage([image])])
    with pytest.raises(OptionError, match="ChatSTBoN"):
        STBoNLLM(engine=engine).invoke("Hi", tools=[multiply])


@every_way
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_thinking_text_and_parallel_calls_stay_apart(ask, version, scripted):
    wanted = [{"a": 3, "b": 12}, {"a": 4, "b": 5}]
    engine = scripted("<think>Hm.</think>On it." + calls(*[("multiply", a) for a in wanted]))
    message = ask(ChatSTBoN(engine=engine, output_version=version).bind_tools([multiply]), "3*12")
    assert "Multiply two integers." in engine.last_prompt()
    assert [call["args"] for call in message.tool_calls] == wanted
    blocks = message.content_blocks
    assert [block["type"] for block in blocks] == ["reasoning", "text", "tool_call", "tool_call"]
    assert (blocks[0]["reasoning"], message.text) == ("Hm.", "On it.")
    assert message.response_metadata["normalized_finish_reason"] == "tool_call"


@every_way
def test_a_cut_off_call_is_invalid_and_not_completed(ask, scripted):
    script = calls(("multiply", {"a": 3, "b": 123456}))
    model = ChatSTBoN(engine=scripted(script), max_tokens=script.index("456"))
    message = ask(model.bind_tools([multiply]), "3*123456")
    assert not message.tool_calls
    assert len(message.invalid_tool_calls) == 1
    assert message.response_metadata["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("choice", "option"),
    [
        (None, "auto"),
        (False, "auto"),
        ("none", "none"),
        (True, "required"),
        ("any", "required"),
        ("required", "required"),
        ("multiply", "multiply"),
        ({"type": "function", "function": {"name": "multiply"}}, "multiply"),
    ],
)
def test_every_tool_choice(choice, option, scripted):
    engine = scripted(calls(("multiply", {"a": 3, "b": 12})))
    message = ChatSTBoN(engine=engine).bind_tools([multiply], tool_choice=choice).invoke("3*12")
    assert engine.options[0].tool_choice == option
    assert bool(message.tool_calls) == (option != "none")


def test_an_agent_calls_a_tool_reads_the_result_and_answers(scripted):
    engine = scripted("<think>Hm.</think>" + calls(("multiply", {"a": 3, "b": 12})), "It is 36.")
    state = create_agent(ChatSTBoN(engine=engine), [multiply]).invoke({"messages": "3*12"})
    assert state["messages"][-1].text == "It is 36."
    call_id = engine.results[0].tool_calls[0].id
    function = {"name": "multiply", "arguments": {"a": 3, "b": 12}}
    assert engine.prompts[1] == [
        {"role": "user", "content": "3*12"},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "content": "36", "tool_call_id": call_id, "name": "multiply"},
    ]
    assert "36" in engine.last_prompt()


def test_a_history_with_an_invalid_call_goes_on(scripted):
    invalid = {"id": "1", "name": None, "args": "{", "error": "cut off"}
    history = [
        HumanMessage("3*12"),
        AIMessage("", invalid_tool_calls=[invalid]),
        ToolMessage("Malformed.", tool_call_id="1", status="error"),
    ]
    assert ChatSTBoN(engine=scripted("Oh")).bind_tools([multiply]).invoke(history).text == "Oh"


@pytest.mark.parametrize(
    ("response_format", "script"),
    [(Person, ADA), (ToolStrategy(Person), calls(("Person", json.loads(ADA))))],
)
def test_an_agent_takes_tools_and_a_response_format_together(response_format, script, scripted):
    engine = scripted(calls(("multiply", {"a": 3, "b": 12})), script)
    agent = create_agent(ChatSTBoN(engine=engine), [multiply], response_format=response_format)
    state = agent.invoke({"messages": "Ada is 3*12."})
    assert state["messages"][2].content == "36"
    assert state["structured_response"] == Person(name="Ada", age=36)
    assert (engine.options[0].response_schema is not None) == (response_format is Person)


METHODS = {
    "json_schema": "<think>Hm.</think>" + ADA,
    "json_mode": ADA,
    "function_calling": calls(("Person", json.loads(ADA))),
}


@pytest.mark.parametrize(("method", "script"), METHODS.items(), ids=METHODS)
def test_structured_output(method, script, scripted):
    model, ada = ChatSTBoN(engine=scripted(script)), Person(name="Ada", age=36)
    assert model.with_structured_output(Person, method=method).invoke("Who?") == ada
    as_dict = model.with_structured_output(Person.model_json_schema(), method=method)
    assert list(as_dict.stream("Who?"))[-1] == ada.model_dump()
    answer = model.with_structured_output(Person, method=method, include_raw=True).invoke("Who?")
    assert (answer["parsed"], answer["parsing_error"]) == (ada, None)
    thought = answer["raw"].additional_kwargs.get("reasoning_content")
    assert thought == ("Hm." if "<think>" in script else None)


@pytest.mark.parametrize(("method", "script"), METHODS.items(), ids=METHODS)
def test_a_cut_off_structure_is_an_error_and_not_a_three_year_old(method, script, scripted):
    model = ChatSTBoN(engine=scripted(script), max_tokens=script.index("6"))
    with pytest.raises(OutputParserException, match="max_tokens"):
        model.with_structured_output(Person, method=method).invoke("Who?")
    with pytest.raises(OutputParserException, match="max_tokens"):
        list(model.with_structured_output(Person, method=method).stream("Who?"))
    answer = model.with_structured_output(Person, method=method, include_raw=True).invoke("Who?")
    assert answer["parsed"] is None
    assert isinstance(answer["parsing_error"], OutputParserException)


def test_a_failed_validator_ends_a_stream_with_its_error(scripted):
    class Child(Person):
        @field_validator("age")
        @classmethod
        def is_young(cls, age):
            assert age < 2, "too old"

    with pytest.raises(OutputParserException, match="too old"):
        list(ChatSTBoN(engine=scripted(ADA)).with_structured_output(Child).stream("Who?"))


def test_recursive_and_untitled_schemas_reach_the_engine_whole(scripted):
    class Node(BaseModel):
        children: list["Node"]

    engine = scripted('{"children": [{"children": []}]}', "[1, 2]")
    model = ChatSTBoN(engine=engine)
    assert model.with_structured_output(Node).invoke("Go") == Node(children=[Node(children=[])])
    assert engine.options[0].response_schema == Node.model_json_schema()
    numbers = {"type": "array", "items": {"type": "integer"}}
    assert model.with_structured_output(numbers).invoke("Go") == [1, 2]


def test_tool_strategy_ends_on_a_model_that_repeats_its_calls(engine):
    class Verdict(BaseModel):
        is_open: bool

    def look_at_door() -> str:
        """See whether the door is open."""
        return "open"

    model = ChatSTBoN(engine=engine, temperature=0, max_tokens=60).bind(parallel_tool_calls=False)
    agent = create_agent(model, [look_at_door], response_format=ToolStrategy(Verdict))
    state = agent.invoke({"messages": [("user", "Look at the door.")]}, {"recursion_limit": 8})
    assert isinstance(state["structured_response"], Verdict)
