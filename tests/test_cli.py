import subprocess
import sys

import pytest

from draftline.cli import COMMANDS, main, parse


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "draftline", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "numpy", "rich", "pyarrow", "datasets"}
    assert f"usage: draftline {command}" in done.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect --target model", "needs --data"),
        ("inspect --target model --data a.jsonl --promt-column q", "Did you mean --prompt-column?"),
        ("export --drafter run --format gguf --out a.gguf", "without a flag"),
        ("inspect --target model --data missing.jsonl", "Cannot read missing.jsonl"),
        ("regenerate --target model --data a.jsonl --out b.jsonl.gz", "End the name in .jsonl"),
        ("train --target model --data . --out run", "Put --out somewhere else"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(line, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q"}\n')
    assert main(line.split()) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert cause in errors
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_a_misspelt_key_or_extra_flag_suggests_the_right_one(tmp_path, capsys):
    (tmp_path / "run.toml").write_text("token_budgit = 8\n")
    assert main(["plan", "--config", str(tmp_path / "run.toml")]) == main(["plan", "--jsno"]) == 2
    errors = capsys.readouterr().err
    assert "Did you mean `token_budget`?" in errors and "Did you mean --json?" in errors


def test_flags_override_the_config_file(tmp_path):
    (tmp_path / "run.toml").write_text('target = "model"\ndata = ["a"]\nout = "run"\nepochs = 2\nprompt-column = "q"\n')
    config, _ = parse(["train", "--config", str(tmp_path / "run.toml"), "--steps", "5", "--data", "b", "c"])
    assert (config.steps, config.epochs, config.data, config.prompt_column) == (5, None, ("b", "c"), "q")


@pytest.mark.parametrize("value", ["--enforce-eager", "--seed=1 --max-num-seqs 8"])
def test_engine_args_may_look_like_flags(value):
    config, _ = parse(["regenerate", "--target=model", "--data=a", "--engine-args", value, "--out=b"])
    assert config.engine_arguments() == value.split()
