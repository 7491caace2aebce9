import json
import os
from functools import partial

import pytest
import ray.data

from stbon_engine import Engine, OptionError
from stbon_engine.evaluation import EvaluationError, Item, Task, evaluate
from stbon_integrations.ray import answer_dataset, on_replicas
from tests.ray.conftest import LOADING


def test_a_killed_replica_loses_and_duplicates_no_row(cluster, folder, local, tmp_path):
    driver = os.getpid()

    def reward(prompt, answer):
        if os.getpid() != driver:
            (tmp_path / f"pid-{os.getpid()}").touch()
            if "Question 13?" in str(prompt) and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os._exit(1)
        return len(answer)

    options = {"strategy": "reward", "reward": reward, "best_of": 2, "max_tokens": 6, "seed": 1}
    prompts = [None, *(f"Question {number}?" for number in range(1, 32))]
    rows = [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
    dataset = ray.data.from_items(rows, override_num_blocks=1)
    stage = answer_dataset(dataset, folder, replicas=2, batch_size=4, loading=LOADING, **options)
    done = sorted(stage.take_all(), key=lambda row: row["id"])

    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("pid-*"))) >= 2
    assert [{"id": row["id"], "prompt": row["prompt"]} for row in done] == rows
    bad, *results = [row["result"] for row in done]
    assert bad["text"] is None
    assert bad["error"].startswith("PromptError: ")
    for result, expected in zip(results, local.batch(prompts[1:], **options), strict=True):
        assert (result["text"], result["error"]) == (expected.text, None)
        assert result["sampled_tokens"] == expected.usage.sampled_tokens
        assert json.loads(result["trace"])["branches"] == expected.trace.branches


def test_an_evaluation_on_replicas_equals_a_local_one(cluster, folder, tmp_path, monkeypatch):
    items = [Item(f"What is {n} + {n}?", str(2 * n)) for n in range(16)]
    settings = {"best_of": 3, "max_tokens": 6, "timed": 0, "progress": False, "loading": LOADING}
    run = partial(evaluate, folder, grader=lambda text, _: len(text) / 100, **settings)
    expected = run(Task("sums", items), out=tmp_path / "local")

    monkeypatch.setattr(Engine, "start", lambda *_, **__: pytest.fail("It ran in this process."))
    too_long = Item("word " * 3000, "1", where="line 17")
    spread = partial(on_replicas, replicas=1)
    run = partial(run, out=tmp_path / "ray", spread=spread)
    with pytest.raises(EvaluationError, match=r"line 17: .*context window"):
        run(Task("sums", [*items, too_long]))
    # The batch before the bad question was saved, so this starts no replica.
    assert run(Task("sums", items), spread=lambda *_: pytest.fail("Work was lost.")) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt_column": "text"}, "'text' is not among"),
        ({"result_column": "prompt"}, "overwrite"),
        ({"best_of": 0}, "best_of=0"),
        ({"replicas": 0}, "replicas=0"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_settings_are_refused_before_any_work(options, words, cluster):
    with pytest.raises(OptionError, match=words):
        answer_dataset(ray.data.from_items([{"prompt": "Hi"}]), "model", **options)
