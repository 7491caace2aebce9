import io
import re

import pytest

from benchmarks import gpu
from stbon_engine import Engine
from stbon_integrations.cli import main
from tests.models import SMALL_MODEL


def test_ask_streams_the_answer_and_shows_the_branches(engine, capsys):
    prompt, options = "Why is the sky blue?", {"seed": 0, "max_tokens": 50, "best_of": 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--model", SMALL_MODEL, "--dtype", "float32", "--show-branches"]
    assert main(["ask", *flags, prompt]) == 0
    shown, result = capsys.readouterr().out, engine.generate(prompt, **options)
    trace = result.trace
    assert shown.startswith(result.text + "\n")
    words = " ".join(shown.split())
    assert f"Split at step {trace.split_step}. Votes: {' '.join(map(str, trace.votes))}" in words
    assert re.search(rf"\* {trace.winner} {trace.votes.count(trace.winner)} ", words)
    assert f"so {4 * len(result.token_ids) - result.usage.sampled_tokens} (" in words


def test_ask_reads_standard_input(tiny_folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
    flags = ["--model", tiny_folder, "--temperature=0", "--max-tokens=4", "--show-branches"]
    assert main(["ask", *flags, "-"]) == 0
    with Engine(tiny_folder) as tiny:
        expected = tiny.generate("Hello", temperature=0, max_tokens=4).text
    assert capsys.readouterr().out.startswith(expected + "\n")


@pytest.mark.parametrize(
    ("flags", "message"), [(["--best-of=0"], "best_of=0"), (["--model=/no/model"], "/no/model")]
)
def test_an_error_is_a_message_and_not_a_traceback(flags, message, capsys):
    assert main(["ask", *flags, "Hi"]) == 1
    assert message in capsys.readouterr().err.partition("stbon: ")[2]


def test_the_gpu_benchmark_rehearses(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["gpu.py", "--rehearse"])
    gpu.main()
    table = capsys.readouterr().out
    assert len(re.findall(r"\| toy \| .* \| \d+ tokens/s", table)) == 14
    assert table.count("TFLOP/s") == 3 and "agree with transformers" in table
    assert "skipped" not in table
