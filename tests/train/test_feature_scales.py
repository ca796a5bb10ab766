"""Training on scaled features: what the scales are, and that nothing outside the run can tell."""

import json
import shutil

import numpy as np
import pytest
import torch

from draftline.train.feature_scales import measure_exponents
from tests.helpers import make_batch, read_losses, read_metrics
from tests.run.runs import STOPPED, Command, weights


def test_scales_equalise_the_answers_channels_within_limits():
    batch = make_batch((30, 20), 64, 1)
    features = torch.tensor([1.0, -4.0, 0.25, 0.0]).repeat(64, 1)
    features[torch.from_numpy(~batch.supervised), 0] = 1e4
    assert measure_exponents(batch, features).tolist() == [1, -1, 3, 6]
    assert measure_exponents(batch, features * np.nan).tolist() == [0, 0, 0, 0]


@pytest.fixture(scope="module")
def command(target, data):
    return Command(target, data)


@pytest.fixture(scope="module")
def scaled(command, tmp_path_factory):
    """A finished run whose export is from its last step."""
    folder = tmp_path_factory.mktemp("scaled") / "run"
    assert command(folder, "--steps=2", "--feature-scaling") == 0
    manifest = json.loads((folder / "checkpoints/step-00000002/manifest.json").read_text())
    assert len(set(manifest["position"]["feature_exponents"])) > 1
    return folder


@pytest.mark.parametrize("flag", ["--feature-scaling", "--no-feature-scaling"])
def test_the_export_computes_from_plain_features_what_was_trained(command, scaled, tmp_path, flag):
    assert command(tmp_path / "next", "--steps=1", f"--init-from={scaled}", flag) == 0
    trained = read_metrics(scaled)[-1]["validation_loss"]
    assert read_metrics(tmp_path / "next")[0]["start_validation_loss"] == pytest.approx(trained, rel=1e-6)


def test_a_resumed_run_and_a_restored_export_keep_the_scales(command, scaled, tmp_path):
    folder = tmp_path / "run"
    assert command(folder, "--steps=2", "--feature-scaling", stop_at=1) == STOPPED
    assert command(folder, "--steps=2") == 0
    assert read_losses(folder) == read_losses(scaled)
    shutil.rmtree(folder / "drafter")
    assert command(folder, "--steps=2") == 0
    assert weights(folder) == weights(scaled)


def test_every_drafter_rank_takes_the_first_batchs_scales(command, tmp_path, warm_children):
    flags = ["--steps=2", "--feature-scaling", "--batches-per-step=2"]
    assert command(tmp_path / "one", *flags) == 0
    assert command(tmp_path / "two", *flags, "--target-ranks=0", "--drafter-ranks=2") == 0
    assert read_losses(tmp_path / "two") == pytest.approx(read_losses(tmp_path / "one"), rel=1e-5)
