"""What run.json and config.toml hold, and which launches may continue a run."""

import json
import platform
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftline.cli import main, parse
from draftline.data.split import split_by_content, split_by_record
from draftline.data.store import Documents
from draftline.distributed.layout import Layout
from draftline.errors import InputError
from draftline.run.recipe import Recipe
from draftline.train import nodes, score
from tests import tiny
from tests.helpers import read_losses
from tests.run.runs import STEPS, STOPPED, contents, launch, plant


def read_json(path):
    return json.loads(path.read_text())


def change_config(target, key, value):
    config = read_json(target / "config.json")
    (config["rope_parameters"] if key == "rope_theta" else config)[key] = value
    (target / "config.json").write_text(json.dumps(config))


def change_one_embedding(target):
    tensors = load_file(target / "model.safetensors")
    tensors["model.embed_tokens.weight"][3] += 1
    save_file(tensors, target / "model.safetensors", {"format": "pt"})


def test_the_config_of_a_copied_folder_continues_the_copy(stopped, originals):
    before = contents(originals)
    assert launch("--config", stopped / "config.toml") == 0
    assert len(read_losses(stopped)) == STEPS
    assert contents(originals) == before


def test_the_config_of_a_renamed_folder_of_the_first_format_continues_it(first_format, tmp_path):
    renamed = first_format.rename(tmp_path / "renamed")
    assert launch("--config=renamed/config.toml") == 0
    assert read_losses(renamed) == pytest.approx(read_json(tmp_path / "losses.json"), abs=1e-4)
    assert not first_format.exists()


def test_data_within_a_moved_folder_moves_with_it(stopped, originals):
    text = (stopped / "config.toml").read_text()
    inside = json.dumps(str(originals / "stopped/answers.jsonl"))
    (stopped / "config.toml").write_text(text.replace("data = [", f"data = [{inside}, "))
    data = parse(["train", f"--config={stopped}/config.toml"])[0].data
    assert data[0] == str(stopped / "answers.jsonl") and data[1] in text


def test_out_keeps_its_meaning_wherever_the_user_has_set_it(stopped, first_format, originals, tmp_path):
    def out(path, *more):
        return parse(["train", f"--config={path}", *more])[0].out

    text = (stopped / "config.toml").read_text()
    assert out(stopped / "config.toml", "--out=given") == "given"
    plant(tmp_path, {"stopped/copy.toml": text, "elsewhere/config.toml": text})
    assert out(stopped / "copy.toml") == out(tmp_path / "elsewhere/config.toml") == str(originals / "stopped")
    for folder in (stopped, first_format):
        plant(folder, {"config.toml": 'target = "model"\ndata = ["chat.jsonl"]\nout = "next"\n'})
        assert out(folder / "config.toml") == "next"


def test_each_launch_is_recorded_without_keys(command, stopped, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setattr("sys.argv", ["pipeline.py", "--key=sk-secret"])
    engine_args = "--engine-args=--api-key sk-secret sk-secret --max-num-batched-tokens 8 --hf-token=sk-secret"
    assert command(stopped, "--server=http://me:sk-secret@127.0.0.1:9/v1") == 2
    assert command(stopped, "--eager", engine_args) == 0
    identity = read_json(stopped / "run.json")
    first, second = identity["launches"]
    assert (first["steps_done"], second["steps_done"], second["gpu"]) == (0, 4, None)
    wanted = {"torch": torch.__version__, "transformers": transformers.__version__, "python": platform.python_version()}
    assert second["versions"].items() >= wanted.items() and second["versions"]["draftline"]
    repeated = parse(shlex.split(second["command"])[1:])[0]
    assert (repeated.out, repeated.steps, repeated.eager) == (str(stopped), STEPS, True)
    assert repeated.engine_args == "--max-num-batched-tokens 8"
    assert "--eager" not in first["command"]
    assert [name for name, data in contents(stopped).items() if data and b"sk-secret" in data] == []
    versions = [read_json(stopped / name)["format_version"] for name in ("run.json", "result.json", "validation.json")]
    assert versions == [4, 1, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda target: change_config(target, "rope_theta", 5.0), "other settings"),
        (change_one_embedding, "other weights"),
    ],
)
def test_a_changed_target_is_refused(command, stopped, tmp_path, capsys, change, cause):
    change(shutil.copytree(command.target, tmp_path / "changed"))
    before = contents(stopped)
    assert command(stopped, f"--target={tmp_path}/changed") == 2
    assert cause in capsys.readouterr().err and contents(stopped) == before


@pytest.mark.parametrize(("key", "value"), [("rope_theta", 5.0), ("rms_norm_eps", 0.01)])
def test_the_first_format_refuses_a_config_that_its_drafter_contradicts(first_format, tmp_path, capsys, key, value):
    change_config(tmp_path / "target", key, value)
    before = contents(first_format)
    assert launch("--config=run/config.toml") == 2
    assert f"another {key} ({value}" in capsys.readouterr().err and contents(first_format) == before


def test_the_first_format_keeps_its_split_and_gains_the_full_fingerprint(first_format, tmp_path, capsys):
    assert launch("--config=run/config.toml", stop_at=3) == STOPPED
    assert launch("--config=run/config.toml") == 0
    assert read_losses(first_format) == pytest.approx(read_json(tmp_path / "losses.json"), abs=1e-4)
    assert read_json(first_format / "run.json")["split"] == "record"
    change_one_embedding(tmp_path / "target")
    assert launch("--config=run/config.toml") == 2 and "other weights" in capsys.readouterr().err


def test_the_third_format_keeps_its_momentum_and_its_plain_features(third_format, tmp_path):
    assert launch("--config=run/config.toml", stop_at=3) == STOPPED
    assert launch("--config=run/config.toml") == 0
    assert read_losses(third_format) == pytest.approx(read_json(tmp_path / "losses.json"), abs=1e-4)
    assert read_json(third_format / "run.json")["recipe"]["momentum"] == 0.95


def test_the_second_format_goes_on_as_it_began(second_format, tmp_path):
    assert launch("--config=run/config.toml", stop_at=3) == STOPPED
    assert launch("--config=run/config.toml") == 0
    assert read_losses(second_format) == pytest.approx(read_json(tmp_path / "losses.json"), abs=1e-4)
    assert read_json(second_format / "run.json")["split"] == "content"


def test_a_new_run_holds_out_no_duplicate_of_what_it_trains_on(command, tmp_path, monkeypatch):
    data = tiny.write_jsonl(tmp_path / "twice.jsonl", list(tiny.conversations(20)) * 2)
    flags = [flag for flag in command.flags(tmp_path / "run") if not flag.startswith("--data")]
    schedules = Recipe.schedules
    overlaps = []

    def watched(recipe, documents, split, *more):
        training, held_out = ({documents.tokens(number).tobytes() for number in side} for side in split)
        overlaps.append((len(held_out) > 0, len(training & held_out)))
        return schedules(recipe, documents, split, *more)

    monkeypatch.setattr(Recipe, "schedules", watched)
    assert launch(*flags, f"--data={data}", stop_at=1) == STOPPED
    assert set(overlaps) == {(True, 0)}


def test_the_closing_score_decodes_the_runs_own_held_out_prompts(first_format, monkeypatch):
    decode = score.decode
    prompts = []

    def watched(model, drafter, prompt, *more):
        prompts.append(prompt)
        return decode(model, drafter, prompt, 2, *more[1:])

    monkeypatch.setattr(score, "decode", watched)
    assert main(["train", "--config=run/config.toml"]) == 0
    documents = Documents(next((first_format / "documents").iterdir()))
    (number,) = split_by_record(documents).held_out
    assert number not in split_by_content(documents).held_out
    assert prompts == [documents.tokens(number)[: documents.supervised(number).argmax()].tolist()]


@pytest.mark.parametrize("fault", ["other data", "other epochs", "no sound checkpoint", "later format"])
def test_a_refused_resume_changes_nothing(command, stopped, tmp_path, fault):
    flags = command.flags(stopped)
    shutil.rmtree(stopped / "logs")
    if fault == "other data":
        flags.append(f"--data={tiny.write_jsonl(tmp_path / 'more.jsonl', tiny.conversations(5, seed=1))}")
    elif fault == "other epochs":  # refused only once the missing store has been made again
        shutil.rmtree(next((stopped / "documents").iterdir()))
        flags = [flag for flag in flags if not flag.startswith("--steps")] + ["--epochs=9"]
    else:
        for manifest in stopped.glob("checkpoints/*/manifest.json"):
            manifest.write_text("damaged" if fault == "no sound checkpoint" else '{"format_version": 99}')
    before = contents(stopped)
    assert launch(*flags) == 2
    assert contents(stopped) == before


def test_a_damaged_store_is_made_again(command, stopped, originals):
    (tokens,) = stopped.glob("documents/*/tokens.bin")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert command(stopped) == 0
    assert read_losses(stopped) == read_losses(originals / "finished")


def test_a_lost_store_that_cannot_be_made_again_is_named_as_the_cause(first_format, tmp_path, capsys):
    (tokens,) = first_format.glob("documents/*/tokens.bin")
    tokens.write_bytes(b"")
    tiny.write_jsonl(tmp_path / "chat.jsonl", tiny.conversations(20, seed=1))
    before = contents(first_format)
    assert launch("--config=run/config.toml") == 2
    assert "its own documents are missing or damaged" in capsys.readouterr().err
    assert contents(first_format) == before


@pytest.mark.parametrize(
    ("node_sizes", "odd_node", "hashed", "named"),
    [([5], None, [], None), ([1, 2, 2], None, [0, 3], None), ([1, 2, 2], 2, [0, 3], "drafter rank 3")],
)
def test_each_other_node_compares_its_target_once(monkeypatch, node_sizes, odd_node, hashed, named):
    """The main rank is 2. Ranks take turns, twice, so that in the second pass each sees what all have sent."""
    job = SimpleNamespace(layout=Layout(2, 3), target_fingerprint="usual", config=SimpleNamespace(target="model"))
    places = [(node, local, size) for node, size in enumerate(node_sizes) for local in range(size)]
    table = torch.zeros(5, 1)
    hashers = []

    def check(rank):
        node, local_rank, size = places[rank]
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(size))

        def fingerprint(source):
            hashers.append(rank)
            return "odd" if node == odd_node else "usual"

        def gather(values):
            table[rank] = float(values[0])
            return table

        monkeypatch.setattr(nodes, "fingerprint", fingerprint)
        everyone = SimpleNamespace(size=5, index=rank, gather=gather, watchdog=SimpleNamespace(pause=lambda: None))
        try:
            nodes.check_same_target(job, None, everyone)
        except InputError as error:
            return str(error)
        return None

    list(map(check, range(5)))
    assert hashers == hashed
    for refusal in map(check, range(5)):
        assert (refusal is None) if named is None else (f"on the node of {named} than" in refusal)
