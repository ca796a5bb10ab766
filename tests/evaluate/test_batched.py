import json
from dataclasses import asdict, replace
from math import inf

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.api import train
from draftline.config import TrainConfig
from draftline.data import store
from draftline.data.read.conversations import Document
from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.evaluate.batched import Budget, Prompt, answer_and_replay
from draftline.evaluate.decode import Sampler, decode
from draftline.evaluate.ngram import replay_ngram
from draftline.report.card import model_card
from draftline.report.page import render_page
from draftline.report.run import read_run
from draftline.report.summary import describe_training
from draftline.run.folder import RunFolder
from draftline.train.score import choose_prompts
from tests import tiny
from tests.drafter.variants import DSPARK, lilicorr
from tests.helpers import SMALL_RUN, make_drafter, make_spec

STOP = 3
PROMPTS = [Prompt([1, 2, 0, 1, 1, 2, 0, 0, 2], 14), Prompt([2, 1], 14), Prompt([0, 2, 2, 1], 10)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads a target with so small a vocabulary that random drafts are often right."""
    shape = {"vocab_size": 4, "pad_token_id": None, "eos_token_id": None, "initializer_range": 0.15}
    folders = {name: tiny.save_target(tmp_path_factory.mktemp(name), name, **shape) for name in ("qwen3", "qwen3_5")}
    return lambda family: AutoModelForCausalLM.from_pretrained(folders[family], dtype=torch.float32)


def cut(rounds, num_tokens):
    ends = np.minimum(np.cumsum([0, *rounds]), num_tokens)
    return [length for length in np.diff(ends).tolist() if length]


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("qwen3_5", DFlash()),
        ("qwen3", DFlash2(2, 8, 4, 2)),
        ("qwen3", DSPARK),
        ("qwen3", lilicorr(3)),
    ],
)
def test_the_rounds_equal_those_of_decoding_one_by_one(load, family, architecture):
    model = load(family)
    if family == "qwen3_5":  # it would stop at once, and a mean of other logits is never the largest
        head = model.get_output_embeddings().weight.data
        head[STOP] = head[:STOP].mean(0)
    spec = make_spec(vocab_size=4, mask_token=0, architecture=architecture)
    drafter = make_drafter(spec)
    wanted = []
    for prompt, limit in PROMPTS:
        # Decoding past the limit keeps the blocks before it whole.
        longer = decode(model, drafter, prompt, limit + spec.block_size, [STOP], Sampler())
        wanted.append((longer.tokens[:limit], cut(longer.rounds, limit - 1)))
    replays = answer_and_replay(model, drafter, PROMPTS, [STOP], Budget(3, 100, inf))
    assert [(answer.tokens, answer.rounds) for answer in replays.drafter] == wanted
    assert len({length for _, rounds in wanted for length in rounds}) > 1  # drafts are both kept and rejected
    assert replays.ngram[0] == replay_ngram(PROMPTS[0].tokens, wanted[0][0])


@pytest.mark.parametrize(
    ("budget", "num_measured"),
    [(Budget(3, 100, inf), 7), (Budget(3, 100, 0), 3), (Budget(7, 15, 0), 5), (Budget(7, 6, 0), 4)],
)
def test_the_budget_bounds_the_prompts(load, budget, num_measured):
    drafter = make_drafter(make_spec(vocab_size=4, mask_token=0))
    replays = answer_and_replay(load("qwen3"), drafter, [Prompt([1, 2], 1)] * 7, [STOP], budget)
    assert len(replays.drafter) == num_measured


def test_prompts_are_distinct_and_sampled_from_all_records(tmp_path):
    def document(first_token):
        return Document([first_token, 7, 8, 9, 9], [False, False, True, True, True])

    records = [[document(number // 2), document(1000 + number)] for number in range(40)]
    store.write_arrays(tmp_path, [store.to_piece(records)])
    documents = store.Documents(tmp_path)
    assert sorted(choose_prompts(documents, np.arange(80), 100)) == [Prompt([first, 7], 3) for first in range(20)]
    few = choose_prompts(documents, np.arange(80), 6)
    assert len(few) == 6 and max(prompt.tokens[0] for prompt in few) >= 10


def test_a_run_shows_its_interval_and_ngram_everywhere(target, data, tmp_path, monkeypatch):
    monkeypatch.setattr("draftline.train.score._MAX_NEW_TOKENS", 12)
    monkeypatch.setattr("draftline.train.score._MAX_UNBATCHED", 2)
    monkeypatch.delattr("draftline.train.score.decode")
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.conversations(3, seed=1))
    options = SMALL_RUN | {"target": target, "data": data, "steps": 1, "out": tmp_path / "run"}
    result = train(TrainConfig(**options, validation_data=[held_out]))
    assert result.acceptance_interval.low <= result.acceptance_length <= result.acceptance_interval.high
    assert result.prompts == 3 and result.ngram_acceptance_length >= 1
    folder = RunFolder(tmp_path / "run")
    stored = json.loads(folder.result.read_text())
    assert stored.pop("format_version") == 1 and stored.items() <= asdict(result).items()

    figures = {"acceptance_length": 2.5, "acceptance_interval": {"low": 2.41, "high": 2.59}}
    folder.result.write_text(json.dumps(stored | figures | {"ngram_acceptance_length": 1.73}))
    run = read_run(folder)
    printed = describe_training(
        replace(result, acceptance_interval=run.measured_interval, ngram_acceptance_length=1.73)
    )
    for text in (printed, model_card(run), render_page(run)):
        assert "2.41 to 2.59" in text and "1.73" in text

    folder.result.write_text(json.dumps({"format_version": 1, "steps": 1, "acceptance_length": 2.5}))  # as released
    run = read_run(folder)
    for text in (model_card(run), render_page(run)):
        assert "2.50" in text and "95% interval" not in text and "n-gram" not in text
