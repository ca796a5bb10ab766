"""Acceptance by context length, in `eval` and in the closing figure."""

import json
from dataclasses import asdict

from draftline.api import train
from draftline.cli import main
from draftline.commands import train as command
from draftline.config import TrainConfig
from draftline.evaluate.batched import Prompt, Replays
from draftline.evaluate.decode import Answer
from draftline.evaluate.figures import acceptance_by_context, acceptance_interval
from draftline.formats import zlab
from draftline.report.summary import describe_training
from draftline.run.result import ClosingScore
from tests import tiny
from tests.helpers import SMALL_RUN, make_drafter, make_spec


def answer(*rounds):
    return Answer([], list(rounds), 0.0)


def test_a_round_counts_by_the_tokens_before_its_anchor():
    """The second answer's rounds follow 250, 256 and 257 tokens."""
    found = acceptance_by_context([answer(5), answer(6, 1, 4), answer(2, 3), answer()], [1025, 250, 10, 5000])
    figures = [(bound, group.acceptance_length, group.rounds, group.prompts) for bound, group in found.items()]
    assert figures == [("256", 3, 4, 2), ("512", 4, 1, 1), ("2048", 5, 1, 1)]
    assert found["256"].acceptance_interval == acceptance_interval([answer(6, 1), answer(2, 3)])
    assert found["512"].acceptance_interval is None


def test_eval_gives_a_table_only_where_lengths_differ(target, tmp_path, capsys):
    zlab.export(make_drafter(make_spec()), tmp_path / "drafter")

    def run(lengths, *flags):
        prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "a" * length} for length in lengths])
        given = ["--target", target, "--drafter", str(tmp_path / "drafter"), "--prompts", prompts]
        assert main(["eval", *given, "--max-new-tokens", "3", *flags]) == 0
        return capsys.readouterr().out

    result = json.loads(run([600, 5, 6], "--json"))
    assert result["by_context"] == result["drafters"][0]["by_context"]
    for by_context in (result["by_context"], result["ngram"]["by_context"]):
        assert {bound: group["prompts"] for bound, group in by_context.items()} == {"256": 2, "1024": 1}
    assert sum(group["rounds"] for group in result["by_context"].values()) == result["drafters"][0]["rounds"]

    *_, header, short, long = run([600, 5, 6]).splitlines()
    assert header.startswith("Context length") and header.endswith("n-gram")
    assert short.split()[:4] == ["up", "to", "256", "2"]
    assert long.split()[:5] == ["up", "to", "1,024", "1", f"{result['by_context']['1024']['acceptance_length']:.3f}"]
    assert "Context length" not in run([5, 6])


def test_the_closing_figure_reaches_the_console_the_file_and_the_page(target, data, tmp_path, monkeypatch):
    prompts = [Prompt([0] * length, 8) for length in (10, 3000, 9000)]  # time ran out before the last
    by_context = Replays([answer(3, 4), answer(1, 1, 2, 1)], []).by_context(prompts)
    monkeypatch.setattr(command, "score", lambda job, source: ClosingScore(2.0, prompts=2, by_context=by_context))
    result = train(TrainConfig(**SMALL_RUN, target=target, data=data, out=tmp_path, steps=1))

    rows = [line.split() for line in describe_training(result).splitlines() if "up to" in line]
    assert rows == [["up", "to", "256", "1", "3.500"], ["up", "to", "4,096", "1", "1.250"]]
    assert json.loads((tmp_path / "result.json").read_text())["by_context"] == asdict(result)["by_context"]
    section = result.report.read_text().partition("By context length, decoded")[2].partition("</section>")[0]
    assert "up to 4,096" in section and "<b>1.25</b>" in section
