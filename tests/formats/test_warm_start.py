"""An initial checkpoint may store copies of its target's embedding and head, but none of its own."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline.api import train
from draftline.config import PlanConfig, TrainConfig
from draftline.errors import InputError
from draftline.formats import zlab
from draftline.formats.warm_start import read_initial_weights
from draftline.run.recipe import choose_recipe
from draftline.target.source import Source
from tests.helpers import CPU, SMALL_RUN, make_drafter, make_spec

TOKENS = torch.tensor([2, 3, 10, 271])
D2T = TOKENS - torch.arange(4)
T2D = torch.isin(torch.arange(272), TOKENS)


def with_trained_row(table):
    changed = table.clone()
    changed[259] *= 1.05
    return changed


# Each takes the target's embedding and head, which differ.
COPIES = {
    "whole": lambda embedding, head: {"embed_tokens.weight": embedding, "lm_head.weight": head},
    "rounded": lambda embedding, head: {"embed_tokens.weight": embedding.half(), "lm_head.weight": head.bfloat16()},
    "d2t": lambda embedding, head: {"embed_tokens.weight": embedding, "lm_head.weight": head[TOKENS], "d2t": D2T},
    "t2d": lambda embedding, head: {"lm_head.weight": head[TOKENS], "t2d": T2D},
}
OWN = {
    "lm_head, one row": lambda embedding, head: {"lm_head.weight": with_trained_row(head)},
    "lm_head, tied": lambda embedding, head: {"lm_head.weight": embedding},
    "lm_head, other rows": lambda embedding, head: {"lm_head.weight": head[:4], "d2t": D2T},
    "lm_head, no mapping": lambda embedding, head: {"lm_head.weight": head[:4]},
    "lm_head, rows outside": lambda embedding, head: {"lm_head.weight": head[TOKENS], "d2t": D2T + 1},
    "embed_tokens, one row": lambda embedding, head: {"model.embed_tokens.weight": with_trained_row(embedding)},
}


@pytest.fixture
def options_with(targets, data, tmp_path):
    """A function from the tensors to add to an initial checkpoint, to the options of a run that starts from it."""

    def make(choose_tensors):
        folder = tmp_path / "initial"
        zlab.export(make_drafter(make_spec()), folder)
        target = load_file(f"{targets('qwen3')}/model.safetensors")
        added = choose_tensors(target["model.embed_tokens.weight"], target["lm_head.weight"])
        save_file(added, folder / "vocabulary.safetensors")
        return SMALL_RUN | {"target": targets("qwen3"), "data": data, "out": tmp_path / "run", "init_from": folder}

    return make


@pytest.mark.parametrize("case", COPIES)
def test_a_copy_of_the_targets_is_accepted(options_with, case):
    config = TrainConfig(**options_with(COPIES[case]))
    recipe, _ = choose_recipe(config, Source.open(config), on_gpu=False)
    assert read_initial_weights(recipe.init_from).keys() == make_drafter(make_spec()).state_dict().keys()


@pytest.mark.parametrize("case", OWN)
def test_an_own_table_is_refused_by_name(options_with, case):
    options = options_with(OWN[case])
    tensor = case.split(",")[0]
    with pytest.raises(InputError, match=f"its own {tensor}"):
        train(TrainConfig(**options, steps=1))
    with pytest.raises(InputError, match=tensor):
        zlab.load(str(options["init_from"]), CPU, torch.float32)


def test_a_plan_reads_no_weights(options_with):
    config = PlanConfig(**options_with(OWN["lm_head, tied"]))
    source = Source.open(config)
    assert choose_recipe(config, source, on_gpu=False)[1].taps == (0, 2)
    assert "shards" not in vars(source)
