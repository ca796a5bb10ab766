import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftline.api import regenerate, train
from draftline.config import RegenerateConfig, TargetOptions, TrainConfig, read_toml
from draftline.data.read.conversations import Conversation
from draftline.data.store import Documents
from draftline.errors import InputError
from draftline.generate import decoding, local, task
from draftline.generate.attention import use_grouped_attention
from draftline.generate.decoding import Answerer, CacheSize
from draftline.generate.dialogue import Dialogue, Limits
from draftline.target.hf.model import load_model
from draftline.target.source import Source
from tests import tiny
from tests.data.chats import assistant, runs, user

PROMPTS = ["red", "a much longer prompt", "cat dog", "é"]


def greedy(model, prompt, limit, stops):
    """One prompt at a time, with no padding and no cache."""
    tokens = []
    while len(tokens) < limit and not stops.intersection(tokens):
        tokens.append(int(model(torch.tensor([prompt + tokens])).logits[0, -1].argmax()))
    return tokens


def load(target):
    source = Source.open(TargetOptions(target=target))
    return source, load_model(source, torch.device("cpu"), torch.float32)


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture
def config(tmp_path, target):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    return RegenerateConfig(target=target, data=data, out=tmp_path / "out.jsonl", max_new_tokens=6, device="cpu")


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_batched_answers_to_every_turn_are_the_targets_greedy_ones(targets, tmp_path, family):
    # Half of all tokens end an answer, so a random model gets to a second turn. The penalty must have no effect.
    target = shutil.copytree(targets(family), tmp_path / "target")
    settings = {"eos_token_id": list(range(100, 272)), "repetition_penalty": 5.0, "do_sample": True}
    (target / "generation_config.json").write_text(json.dumps(settings))
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"turns": [f"{n} " * n, "more"]} for n in range(1, 25)])
    regenerate(RegenerateConfig(target=target, data=data, out=tmp_path / "out.jsonl", max_new_tokens=4, device="cpu"))
    (source, model), rows = load(target), rows_of(tmp_path / "out.jsonl")
    assert [row["messages"][0]["content"] for row in rows] == [f"{n} " * n for n in range(1, 25)]
    assert any(len(row["messages"]) == 4 for row in rows)
    for row in rows:
        for turn in range(1, len(row["messages"]), 2):
            prompt = source.tokenizer.apply_chat_template(
                row["messages"][:turn], add_generation_prompt=True, return_dict=False
            )
            assert row["messages"][turn]["token_ids"] == greedy(model, prompt, 4, source.stop_tokens)


def test_a_worker_for_each_device_writes_the_same_file(config, tmp_path, monkeypatch, warm_children):
    alone = regenerate(config).out.read_bytes()
    monkeypatch.setattr(local, "worker_environments", lambda device: [{"OMP_NUM_THREADS": "1"}] * 2)
    monkeypatch.setattr(local, "load_model", lambda *arguments: pytest.fail("loaded in the parent"))
    assert regenerate(replace(config, out=tmp_path / "workers.jsonl")).out.read_bytes() == alone


def test_each_worker_sees_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert [one["CUDA_VISIBLE_DEVICES"] for one in local.worker_environments(torch.device("cuda"))] == ["5", "3"]


def test_batches_shrink_until_they_fit_and_answers_keep_their_own_limits(target, monkeypatch):
    source, model = load(target)
    generate = model.generate

    def with_little_memory(tokens, **settings):
        if len(tokens) > 2:
            raise torch.OutOfMemoryError
        return generate(tokens, **settings)

    monkeypatch.setattr(model, "generate", with_little_memory)
    prompts, limits = [[n] * n for n in range(1, 8)], [3, 1, 4, 1, 5, 2, 6]
    expected = [greedy(model, prompt, limit, {258}) for prompt, limit in zip(prompts, limits, strict=True)]
    assert Answerer(model, source.stop_tokens, 0).answer(prompts, limits) == expected


def record_batches(model, monkeypatch):
    """A list that gets the shape [rows, length] of each batch as it ends."""
    shapes = []
    generate = model.generate

    def recorded(tokens, **settings):
        output = generate(tokens, **settings)
        shapes.append(tuple(output.shape))
        return output

    monkeypatch.setattr(model, "generate", recorded)
    return shapes


@pytest.mark.parametrize("temperature", [0, 1])
def test_finished_rows_leave_the_batch_and_the_others_go_on_unchanged(target, monkeypatch, temperature):
    _, model = load(target)
    prompts, limits = [[n] * n for n in range(1, 7)], [2, 12, 2, 2, 12, 2]
    answerer = Answerer(model, {258}, temperature)
    alone = [answerer.answer([prompts[row]], [limits[row]], [row])[0] for row in range(6)]
    shapes = record_batches(model, monkeypatch)
    assert answerer.answer(prompts, limits) == alone
    assert shapes == [(6, 6 + 2), (2, 5 + 12)]


def test_a_batch_never_outgrows_the_cache(target, monkeypatch):
    _, model = load(target)
    monkeypatch.setattr(decoding, "MIN_STEPS", 2)
    prompts = [[n] * 3 for n in range(1, 5)]
    shapes = record_batches(model, monkeypatch)
    found = Answerer(model, {258}, 0, CacheSize(28, tokens_per_row=1)).answer(prompts, [8] * 4)
    assert found == [greedy(model, prompt, 8, {258}) for prompt in prompts]
    assert shapes[0] == (4, 6)
    assert all(rows * (length + 1) <= 28 for rows, length in shapes)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_decoding_step_does_not_repeat_keys_for_each_query_head(targets, monkeypatch, family):
    _, model = load(targets(family))
    prompts = [[5], list(range(1, 12))]
    expected = [greedy(model, prompt, 3, {258}) for prompt in prompts]
    attend, key_heads = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, key, *more, **options: key_heads.append(key.shape[1]) or attend(query, key, *more, **options),
    )
    use_grouped_attention(model)
    assert Answerer(model, {258}, 0).answer(prompts, [3, 3]) == expected
    assert key_heads[-1] == 2


@pytest.mark.parametrize(("precision", "dtype"), [(None, torch.float32), ("fp8", torch.bfloat16)])
def test_the_target_is_loaded_in_the_precision_asked_for_or_the_nearest(config, monkeypatch, caplog, precision, dtype):
    dtypes = []
    monkeypatch.setattr(local, "load_model", lambda *arguments: dtypes.append(arguments[2]) or load_model(*arguments))
    regenerate(replace(config, target_precision=precision))
    assert dtypes == [dtype]
    assert ("has no FP8" in caplog.text) == (precision == "fp8")


def test_samples_follow_the_seed(config, tmp_path):
    def sample(seed, name):
        out = regenerate(replace(config, temperature=1.0, seed=seed, out=tmp_path / name)).out
        return [row["messages"] for row in rows_of(out)]

    assert sample(1, "a.jsonl") == sample(1, "b.jsonl") != sample(2, "c.jsonl")


def test_samples_are_the_same_after_a_resume(config, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": prompt} for prompt in PROMPTS * 2])
    config = replace(config, data=data, temperature=1.0)
    out = regenerate(config).out
    rows = rows_of(out)
    assert len({tuple(row["messages"][1]["token_ids"]) for row in rows}) == 8
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[::3]))
    assert rows_of(regenerate(config).out) == rows


def test_each_turn_has_its_own_random_numbers(target):
    chat, limits = Source.open(TargetOptions(target=target)).chat, Limits(4, 100)
    dialogue = Dialogue(0, 0, 0, Conversation([user("a"), assistant("old"), user("b")]))
    dialogue.advance(chat, limits)
    first = dialogue.sampling_seed(0)
    dialogue.add(assistant("new"), False, chat, limits)
    assert dialogue.sampling_seed(0) != first


def test_samples_have_the_targets_distribution_at_the_temperature(target):
    source, model = load(target)
    expected = (model(torch.tensor([[5]])).logits[0, -1] / 0.2).softmax(-1)
    samples = torch.tensor(Answerer(model, source.stop_tokens, 0.2).answer([[5]] * 4000, [1] * 4000))
    found = samples.flatten().bincount(minlength=len(expected)) / len(samples)
    assert 0.05 < expected.max() < 0.9
    assert (found - expected).abs().max() < 0.025


@pytest.mark.gpu
def test_a_sample_on_a_gpu_does_not_depend_on_its_batch(target):
    source, model = load(target)
    answerer = Answerer(model.cuda(), source.stop_tokens, 1.0)
    together = answerer.answer([[5]] * 3, [8] * 3, [1, 2, 3])
    assert together == [answerer.answer([[5]], [8], [seed])[0] for seed in (1, 2, 3)]
    assert together[0] != together[1]


def test_a_target_that_differs_only_in_its_config_does_not_carry_on_a_file(config, tmp_path):
    regenerate(config)
    other = shutil.copytree(config.target, tmp_path / "other")
    settings = json.loads((other / "config.json").read_text())
    settings["rope_parameters"]["rope_theta"] *= 10
    (other / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="another target"):
        regenerate(replace(config, target=other))


def test_a_file_keeps_the_default_length_of_the_device_that_began_it(config, monkeypatch, caplog):
    def resume_with(here, elsewhere):
        monkeypatch.setattr(task, "longest_answer", lambda options, on_cpu: here if on_cpu else elsewhere)
        return regenerate(replace(config, max_new_tokens=None)).out

    out = resume_with(3, 6)
    whole = out.read_bytes()
    out.write_bytes(whole.splitlines(keepends=True)[0])
    assert resume_with(6, 3).read_bytes() == whole
    assert "was begun with --max-new-tokens 3" in caplog.text


def test_a_finished_file_loads_no_model_and_is_not_mixed_with_another_job(config, tmp_path, monkeypatch):
    first = regenerate(config)
    whole = first.out.read_bytes()
    monkeypatch.setattr(local, "load_model", lambda *arguments: pytest.fail("loaded"))
    assert regenerate(config) == first
    for change in ({"max_new_tokens": 7}, {"target": tiny.save_target(tmp_path / "other", seed=1)}):
        with pytest.raises(InputError, match="other data, another target or other options"):
            regenerate(replace(config, **change))
    assert first.out.read_bytes() == whole


def test_the_data_is_never_written_over(config, tmp_path):
    for change in ({"out": config.data[0]}, {"data": tmp_path}):
        with pytest.raises(InputError, match="would be part of --data"):
            regenerate(replace(config, **change))


@pytest.mark.parametrize("replaces", [False, True])
def test_train_has_the_target_answer_and_a_resumed_run_reuses_that(target, tmp_path, monkeypatch, replaces):
    records = [{"prompt": "red"}, {"messages": [user("cat"), assistant("given")]}, {"prompt": "dog"}]
    data, out = tiny.write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "run"
    sizes = {"steps": 1, "token_budget": 64, "layers": 1, "block_size": 4, "max_new_tokens": 6, "device": "cpu"}
    config = TrainConfig(target=target, data=data, out=out, regenerate=replaces, **sizes)
    train(config)
    (store,) = (out / "documents").iterdir()
    documents, (source, model) = Documents(store), load(target)
    assert len(documents) == 3
    for number in range(3):
        tokens = documents.tokens(number).tolist()
        ((start, end),) = runs(tokens, documents.supervised(number))
        is_own = replaces or number != 1
        expected = greedy(model, tokens[:start], 6, {258}) if is_own else source.tokenizer.encode("given<|im_end|>")
        assert tokens[start:end] == expected

    monkeypatch.setattr(local, "load_model", lambda *arguments: pytest.fail("answered again"))
    assert train(TrainConfig(**read_toml(out / "config.toml", TrainConfig))).steps == 1
    with pytest.raises(InputError, match="Cannot resume"):
        train(replace(config, max_new_tokens=7))
    assert list((out / "documents").iterdir()) == [store]
