import functools
import json
import random
import re
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.api import evaluate
from draftline.cli import main
from draftline.config import EvalConfig, TargetOptions
from draftline.drafter.arch.dflash import DFlash
from draftline.drafter.arch.dflash2 import DFlash2
from draftline.errors import InputError
from draftline.evaluate.decode import Answer, Proposer, Sampler, decode
from draftline.evaluate.figures import Interval
from draftline.formats import zlab
from draftline.report.summary import describe_evaluation
from draftline.target.hf.model import load_model
from draftline.target.hf.reader import Reader
from draftline.target.source import Source
from tests import tiny
from tests.drafter.variants import EverySlot
from tests.helpers import CPU, error, make_drafter, make_spec


def distance(counts, probabilities):
    total = sum(counts.values())
    return sum(abs(counts[outcome] / total - p) for outcome, p in probabilities.items()) / 2


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "qwen3_5_wrapped", "qwen3_5_moe"])
@torch.no_grad()
def test_taking_tokens_back_leaves_no_trace(targets, family):
    model = load_model(Source.open(TargetOptions(target=targets(family))), CPU, torch.float32)
    draw, reader, kept = random.Random(0), Reader(model, (0, 2)), [5, 6, 7]
    reader.read(kept, 1)
    for accepted in (1, 6, 3, 5, 5, 5, 5, 5, 5, 4, 2, 6, 1):
        block = [draw.randrange(256) for _ in range(6)]
        logits, features = reader.read(block, 6)
        wanted = model(torch.tensor([kept + block]), output_hidden_states=True)
        assert error(logits, wanted.logits[0, -6:]) < 1e-4
        assert error(features[:, 64:], wanted.hidden_states[3][0, -6:]) < 1e-4
        reader.forget(6 - accepted)
        kept = kept + block[:accepted]


def test_verification_gives_the_targets_distribution_in_every_slot():
    sampler = Sampler(0.7, torch.Generator().manual_seed(0))
    draft_logits, target_logits = torch.randn(2, 3, 4, generator=sampler.generator)
    counts = [Counter() for _ in range(3)]
    for _ in range(8000):
        produced = sampler.verify(sampler.choose(draft_logits[:2]), draft_logits[:2], target_logits)
        for slot, token in enumerate(produced):
            counts[slot][token] += 1
    for slot, wanted in enumerate((target_logits / 0.7).softmax(1)):
        assert distance(counts[slot], dict(enumerate(wanted.tolist()))) < 0.04
    assert distance(counts[0], dict(enumerate((draft_logits[0] / 0.7).softmax(0).tolist()))) > 0.2


@pytest.fixture
def remembered_passes(monkeypatch):
    """Compute each distinct forward pass once. Thousands of short answers from one drafter need only a few dozen."""

    @functools.cache
    def read_after(model, taps, calls):
        reader = Reader(model, taps)
        for call in calls:
            if call[0] == "forget":
                reader.forget(call[1])
            else:
                result = reader.read(list(call[1]), call[2])
        return result

    class RememberingReader:
        def __init__(self, model, taps):
            self.replay = functools.partial(read_after, model, taps)
            self.calls = []

        def read(self, tokens, num_logits):
            self.calls.append(("read", tuple(tokens), num_logits))
            return self.replay(tuple(self.calls))

        def forget(self, count):
            self.calls.append(("forget", count))

    compute_block = Proposer.block
    blocks = {}

    def block(proposer, anchor_token, size):
        context = [tensor.numpy().tobytes() for layer in proposer.context for tensor in layer]
        key = (anchor_token, size, proposer.length, *context)
        if key not in blocks:
            blocks[key] = compute_block(proposer, anchor_token, size)
        return blocks[key]

    monkeypatch.setattr("draftline.evaluate.decode.Reader", RememberingReader)
    monkeypatch.setattr(Proposer, "block", block)


@pytest.mark.parametrize("architecture", [DFlash(), DFlash2(2, 8, 4, 2)])
@torch.no_grad()
def test_sampled_answers_follow_the_target(tmp_path, architecture, remembered_passes):
    shape = {"vocab_size": 3, "pad_token_id": None, "eos_token_id": None, "initializer_range": 0.15}
    model = AutoModelForCausalLM.from_pretrained(tiny.save_target(tmp_path, "qwen3", num_hidden_layers=2, **shape))
    drafter, prompt = (
        make_drafter(make_spec(taps=(0,), vocab_size=3, mask_token=0, block_size=3, architecture=architecture)),
        [1, 2],
    )
    answers = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = model(torch.cat([torch.tensor(prompt).expand(27, -1), answers], 1)).logits[:, 1:-1]
    wanted = logits.log_softmax(2).gather(2, answers[..., None]).sum((1, 2)).exp()
    sampler = Sampler(1.0, torch.Generator().manual_seed(0))
    samples = [decode(model, drafter, prompt, 3, (), sampler) for _ in range(1500)]
    assert {tuple(sample.rounds) for sample in samples} == {(1, 1), (2,)}  # drafts are both kept and rejected
    counts = Counter(tuple(sample.tokens) for sample in samples)
    assert distance(counts, dict(zip(map(tuple, answers.tolist()), wanted.tolist(), strict=True))) < 0.06


@pytest.mark.parametrize(("architecture", "rounds"), [(DFlash(), [5, 5, 3]), (EverySlot(), [6, 6, 1])])
def test_a_round_can_accept_every_draft_of_its_architecture(target, architecture, rounds):
    model = load_model(Source.open(TargetOptions(target=target)), CPU, torch.float32)
    model.get_output_embeddings().weight.data.zero_()  # the drafter shares it, so both always choose token 0
    drafter = make_drafter(make_spec(architecture=architecture))
    assert decode(model, drafter, [5, 6], 14, (), Sampler()).rounds == rounds


@pytest.fixture
def given(tmp_path, target):
    zlab.export(make_drafter(make_spec()), tmp_path / "drafter")
    prompts = [{"prompt": "one", "source": "a"}, {"prompt": "two", "source": "b"}, *tiny.conversations(1)]
    return {
        "target": target,
        "drafter": tmp_path / "drafter",
        "prompts": tiny.write_jsonl(tmp_path / "p.jsonl", prompts),
    }


def test_json_is_one_object_and_nothing_else(given, capsys):
    assert main(["eval", *(f"--{name}={value}" for name, value in given.items()), "--max-new-tokens=9", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["lossless"] is True and result["speedup"] > 0 and set(result["by_source"]) == {"a", "b"}
    tokens, rounds = (result["drafters"][0][key] for key in ("tokens", "rounds"))
    assert result["acceptance_length"] == tokens / rounds == pytest.approx(1 + sum(result["by_slot"]))
    assert result["speedup_measured"] == "in process"


def test_ngram_drafting_is_scored_on_the_plain_answers(given, monkeypatch):
    def scripted(model, drafter, prompt, *more):
        if drafter:
            return Answer([300, 301, 302, 303], [3], 1.0)
        return Answer([300, 301, 302, 300, 301, 302, 300], [1] * 6, 1.0)  # lookup takes the rounds 1, 1, 1, 1, 2

    monkeypatch.setattr("draftline.evaluate.local.decode", scripted)
    result = evaluate(EvalConfig(**given))
    assert result.ngram.acceptance_length == 1.2 == result.ngram.by_source["b"]
    assert result.acceptance_interval == Interval(3, 3)
    assert re.search(r"3.000 +3.00 to 3.00 .*\nn-gram .* 1.200 +1.20 to 1.20 ", describe_evaluation(result))


def test_drafters_and_block_sizes_share_one_table(given, tmp_path, capsys):
    zlab.export(make_drafter(make_spec("sliding causal", taps=(1,))), tmp_path / "other")
    drafters, usual = [str(given["drafter"]), str(tmp_path / "other")], given | {"max_new_tokens": 9}
    both = evaluate(EvalConfig(**usual | {"drafter": drafters}, block_size=[2, 5], temperature=2)).drafters
    assert [(one.drafter, len(one.by_slot)) for one in both] == [(name, slots) for name in drafters for slots in (1, 4)]
    (alone,) = evaluate(EvalConfig(**usual | {"drafter": drafters[1]}, temperature=2)).drafters
    assert (alone.by_slot, alone.by_source) == (both[3].by_slot, both[3].by_source)
    assert both[2].acceptance_length <= 2 and both[3].by_slot[1] > 0
    flags = [f"--target={given['target']}", f"--prompts={given['prompts']}", "--max-new-tokens=9"]
    assert main(["eval", *flags, "--drafter", *drafters, "--block-size", "2", "5"]) == 0
    printed = capsys.readouterr().out
    assert "In-process speed-up" in printed and [printed.count(f"\n{name} ") for name in drafters] == [2, 2]


def test_changed_text_is_noticed(given, monkeypatch):
    monkeypatch.setattr(Reader, "forget", lambda self, count: None)
    assert evaluate(EvalConfig(**given, max_new_tokens=24)).lossless is False


def test_a_drafter_for_another_target_is_refused(given):
    zlab.export(make_drafter(make_spec(num_target_layers=9)), given["drafter"])
    with pytest.raises(InputError, match="num_target_layers 9"):
        evaluate(EvalConfig(**given))


def test_rounds_equal_the_dflash_packages_on_a_real_drafter(shared_data, monkeypatch):
    dflash = pytest.importorskip("dflash.model")
    monkeypatch.setattr(dflash, "_cuda_time", lambda: random.random())
    source, folder = Source.open(TargetOptions(target=tiny.SMOLLM2)), shared_data / "specforge-drafter"
    model, message = load_model(source, CPU, torch.float32), {"role": "user", "content": "What is 12 times 14?"}
    prompt = source.tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    ours = decode(model, zlab.load(str(folder), CPU, torch.float32), prompt, 32, source.stop_tokens, Sampler())
    drafter = dflash.DFlashDraftModel.from_pretrained(folder, dtype=torch.float32)
    theirs = dflash.dflash_generate(drafter, model, torch.tensor([prompt]), 32, [2], return_stats=True)
    assert ours.rounds == theirs.acceptance_lengths and max(ours.rounds) > 2
    assert prompt + ours.tokens == theirs.output_ids[0].tolist()
