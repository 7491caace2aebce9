"""The tests share two replicas and run in order: the last ones kill one and delete the rest."""

import asyncio
import copy
import ipaddress
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve
from ray._common.usage import usage_lib

from stbon_engine import (
    ContextWindowError,
    EngineClosedError,
    GenerationError,
    ModelLoadError,
    OptionError,
    PromptError,
    SchemaError,
)
from stbon_integrations import ChatSTBoN
from stbon_integrations.llama_index import STBoNLLM
from stbon_integrations.ray import RayEngine, deploy
from tests.ray.conftest import LOADING

SHORT = {"best_of": 4, "window": 3, "max_tokens": 12, "seed": 7}
LONG = {"best_of": 1, "max_tokens": 1900, "seed": 7}
PROMPTS = [f"Question {number}?" for number in range(24)]


@pytest.fixture(scope="module")
def remote(cluster, folder):
    yield deploy(folder, replicas=2, **LOADING)
    serve.delete("stbon")


def in_replicas(function):
    """Call `function(replica, running requests)` inside each replica's process."""

    def call(_):
        replica = serve.get_replica_context().servable_object
        return function(replica, list(replica._engine._worker.usable_loop().queues.running))

    actors = ray.util.list_named_actors(all_namespaces=True)
    named = [ray.get_actor(**actor) for actor in actors if "SERVE_REPLICA" in actor["name"]]
    return ray.get([actor.__ray_call__.remote(call) for actor in named])


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def essence(result):
    return result.text, result.token_ids, result.finish_reason, result.trace.votes


def test_the_cluster_listens_only_on_loopback(remote):
    remote.generate("Hi", **SHORT)
    listening = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            sockets = [own for own in process.net_connections() if own.status == "LISTEN"]
        except psutil.NoSuchProcess:
            continue
        for own in sockets:
            listening.setdefault(process.pid, []).append(own.laddr.ip.removeprefix("::ffff:"))
    assert {*in_replicas(lambda *_: os.getpid())} < {*listening}
    assert all(ipaddress.ip_address(ip).is_loopback for own in listening.values() for ip in own)
    assert not serve.status().proxies


def test_the_head_has_no_cause_to_call_out(remote, cluster, monkeypatch):
    children = psutil.Process().children()
    (head,) = [child for child in children if "dashboard.py" in " ".join(child.cmdline())]
    environment = head.environ()
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert "--disable-frontend" in head.cmdline()
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "probed")
    settings = f"{environment['HOME']}/ray_bootstrap_config.yaml"
    assert usage_lib.get_cluster_config_to_report(settings).cloud_provider == "local"
    assert [Path.home(), *in_replicas(lambda *_: Path.home())] == [cluster] * 3


def test_replicas_have_the_priority_of_a_local_engine(remote):
    assert in_replicas(lambda *_: psutil.Process().nice()) == [psutil.Process().nice()] * 2


def test_seeded_answers_equal_the_local_engines(remote, local):
    expected = [local.generate(prompt, **SHORT) for prompt in PROMPTS]
    results = remote.batch(PROMPTS, **SHORT)
    assert list(map(essence, results)) == list(map(essence, expected))
    assert len({result.text for result in results}) > 12
    assert results[0].trace.branches == expected[0].trace.branches
    assert results[0].trace.features[0] == pytest.approx(expected[0].trace.features[0], abs=1e-3)
    assert all(in_replicas(lambda replica, _: replica._engine.runner.cache.prefixes.nbytes))


async def test_streams_and_counts_work_inside_an_event_loop(remote, local):
    expected = local.generate("Hi", **SHORT)
    for chunks in (
        list(remote.stream("Hi", **SHORT)),
        [c async for c in remote.astream("Hi", **SHORT)],
    ):
        assert "".join(chunk.text for chunk in chunks) == expected.text
        assert essence(chunks[-1].result) == essence(expected)
    assert essence(await remote.agenerate("Hi", **SHORT)) == essence(expected)
    assert remote.encode("Grüße") == local.encode("Grüße")
    assert remote.count_tokens("Hi", raw=True) == local.count_tokens("Hi", raw=True)
    assert (remote.model_id, remote.context_window) == (local.model_id, local.context_window)


def test_the_adapters_take_the_client_and_its_copies(remote, local):
    chat = ChatSTBoN(engine=remote, **SHORT)
    expected = local.generate("Hi", **SHORT).text
    for own in (chat, copy.deepcopy(chat), pickle.loads(pickle.dumps(chat))):
        assert own.invoke("Hi").text == expected
    assert STBoNLLM(engine=copy.copy(remote), **SHORT).complete("Hi").text == expected


def test_tool_calls_cross(remote):
    unit = {"type": "object", "properties": {"unit": {"const": "°C"}}, "required": ["unit"]}
    tool = {"type": "function", "function": {"name": "heat", "parameters": unit}}
    options = {"tools": [tool], "tool_choice": "heat", "parallel_tool_calls": False}
    chunks = list(remote.stream("Hi", best_of=1, max_tokens=200, seed=0, **options))
    (call,) = [call for chunk in chunks for call in chunk.tool_calls]
    assert (call.name, call.arguments) == ("heat", {"unit": "°C"})
    assert chunks[-1].result.tool_calls == [call]


@pytest.mark.parametrize(
    ("kind", "prompt", "options"),
    [
        (ContextWindowError, "word " * 3000, {}),
        (PromptError, [{"role": "user"}, 3], {}),
        (OptionError, "Hi", {"best_of": 0}),
        (SchemaError, "Hi", {"response_schema": {"type": "array", "uniqueItems": True}}),
        (GenerationError, "Hi", {**SHORT, "strategy": "reward", "reward": lambda *_: 1 / 0}),
    ],
    ids=["window", "prompt", "option", "schema", "scorer"],
)
def test_errors_keep_their_type_and_words(kind, prompt, options, remote, local):
    with pytest.raises(kind) as expected:
        local.generate(prompt, **options)
    for call in (remote.generate, lambda *a, **k: list(remote.stream(*a, **k))):
        with pytest.raises(kind) as raised:
            call(prompt, **options)
        assert (raised.type, raised.value.args) == (expected.type, expected.value.args)


def test_one_failure_in_a_batch_is_its_own(remote, local):
    prompts = ["Hi", "word " * 3000, "Hi"]
    first, failure, last = remote.batch(prompts, return_exceptions=True, **SHORT)
    assert isinstance(failure, ContextWindowError)
    assert first.text == last.text == local.generate("Hi", **SHORT).text


def test_use_after_fork_says_why_not(remote):
    if not (child := os.fork()):
        try:
            remote.generate("Hi", **SHORT)
        except EngineClosedError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_what_cannot_be_sent_or_found_is_named(remote):
    with pytest.raises(OptionError, match=r"cannot be sent.*lock"):
        remote.generate("Hi", template_options={"lock": threading.Lock()})
    with pytest.raises(EngineClosedError, match="no application named 'other'"):
        RayEngine("other").generate("Hi")


def watch_the_request():
    """Wait until one runs, and note from then on whether the engine finishes it."""

    def watch(replica, running):
        replica.results = results = []
        for request in running:

            def put(event, put=request.stream.put):
                results.append(getattr(event, "result", None))
                put(event)

            request.stream.put = put
        return running != []

    until(lambda: any(in_replicas(watch)))


def assert_it_stopped_early():
    until(lambda: not any(in_replicas(lambda _, running: len(running))))
    assert not any(in_replicas(lambda replica, _: any(replica.results)))


def test_closing_a_stream_stops_the_replicas_work(remote):
    stream = remote.stream("Hi", **LONG)
    next(stream)
    watch_the_request()
    stream.close()
    assert_it_stopped_early()


@pytest.mark.parametrize("error", [asyncio.CancelledError, EngineClosedError])
async def test_cancelling_a_task_or_closing_a_client_stops_the_replicas_work(error, remote):
    client = RayEngine()
    task = asyncio.create_task(client.agenerate("Hi", **LONG))
    await asyncio.to_thread(watch_the_request)
    client.close() if error is EngineClosedError else task.cancel()
    with pytest.raises(error):
        await task
    assert_it_stopped_early()


def test_a_killed_replica_breaks_its_stream_and_loses_no_answer(remote, local):
    def victim(_, running):
        return {request.stream.streamed for request in running} == {True, False} and os.getpid()

    options = SHORT | {"max_tokens": 30}
    stream = remote.stream("Hi", **LONG)
    next(stream)
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(remote.batch, PROMPTS, **options)
        psutil.Process(until(lambda: max(in_replicas(victim)))).kill()
        with pytest.raises(GenerationError, match="died in the middle"):
            list(stream)
        expected = local.batch(PROMPTS, **options)
        assert list(map(essence, batch.result())) == list(map(essence, expected))


def test_a_call_to_a_deleted_application_ends(remote):
    serve.delete("stbon")
    with pytest.raises(EngineClosedError, match="no application named 'stbon'"):
        remote.generate("Hi")


def test_a_model_that_does_not_load_names_the_cause(cluster, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(ModelLoadError, match="encoder-decoder"):
        deploy(tmp_path, name="broken")
