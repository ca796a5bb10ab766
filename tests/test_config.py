import pytest

from draftline.config import GPU_NAMES, InspectConfig, RegenerateConfig, TrainConfig, read_toml, to_toml
from draftline.errors import InputError
from draftline.system.gpus import GPUS

NEEDED = {"target": "model", "data": "data.jsonl", "out": "run"}


def test_template_options_are_typed():
    entries = ["enable_thinking=False", "effort=high", "budget=512", 'name="true"', "rule=a=b"]
    variables = InspectConfig(target="model", data="data", template_options=entries).template_variables()
    assert variables == {"enable_thinking": False, "effort": "high", "budget": 512, "name": "true", "rule": "a=b"}


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (TrainConfig, {"template_options": ["thinking"]}, "Give KEY=VALUE"),
        (TrainConfig, {"steps": 0}, "--steps cannot be 0"),
        (TrainConfig, {"steps": "9"}, "whole number"),
        (TrainConfig, {"steps": 1, "epochs": 1}, "Give one of them"),
        (TrainConfig, {"data": []}, "--data cannot be empty"),
        (RegenerateConfig, {"server_model": "name"}, "Give --server too"),
        (RegenerateConfig, {"temperature": float("nan")}, "Give a number"),
    ],
)
def test_a_bad_value_names_its_flag_or_remedy(kind, options, cause):
    with pytest.raises(InputError, match=cause):
        kind(**NEEDED | options)


def test_a_config_is_read_back_from_its_toml(tmp_path):
    config = TrainConfig(**NEEDED, template_options=['a="é"', "b=1"], prompt_column="Frage", regenerate=True, epochs=2)
    (tmp_path / "config.toml").write_text(to_toml(config), encoding="utf-8")
    assert TrainConfig(**read_toml(tmp_path / "config.toml", TrainConfig)) == config


def test_every_gpu_that_can_be_named_has_its_figures():
    assert tuple(GPUS) == GPU_NAMES
