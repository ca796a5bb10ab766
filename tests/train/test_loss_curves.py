"""Short training runs must repeat their stored losses, so that a refactor cannot change what is learnt.

On the kind of machine that stored them, the losses are equal to the bit. Elsewhere, matmuls round differently.
After a deliberate change to the numerics, store them again: STORE_LOSS_CURVES=1 pytest tests/train/test_loss_curves.py
"""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from draftline.api import train
from draftline.config import TrainConfig
from tests import tiny
from tests.helpers import read_metrics

STORED = Path(__file__).with_name("loss_curves.json")
FIRST_DEFAULTS = {"momentum": 0.95, "feature_scaling": False}  # with which the curves were stored
RECIPES = {
    f"{architecture} {loss} {optimizer}": {"architecture": architecture, "loss": loss, "optimizer": optimizer}
    for architecture in ("dflash", "dflash2")
    for loss in ("ce", "kl", "lk")
    for optimizer in ("muon", "adamw")
}
RECIPES["the DFlash paper's recipe"] = {"optimizer": "adamw", "slot_weights": "decay", "causal": False, "window": 0}
RECIPES["argmax labels, eager"] = {"labels": "argmax", "eager": True}
RECIPES["dflash2, eager"] = {"architecture": "dflash2", "eager": True}
RECIPES["dspark ce muon"] = {"architecture": "dspark", "loss": "ce", "optimizer": "muon"}
RECIPES["lilicorr ce muon"] = {"architecture": "lilicorr", "loss": "ce", "optimizer": "muon"}


def describe_machine():
    """All that decides how a matmul rounds."""
    cpuinfo = Path("/proc/cpuinfo")
    processors = re.findall(r"(?:vendor_id|cpu family)\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return " ".join([f"torch {torch.__version__}", torch.backends.cpu.get_cpu_capability(), *processors[:2]])


@pytest.fixture
def one_thread():
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(num_threads)


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_repeats_its_stored_losses(name, target, tmp_path, one_thread):
    # With one record nothing is held out, so the curves do not depend on how the data is split.
    messages = [message for record in tiny.conversations(4) for message in record["messages"]]
    data = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}])
    sizes = {"token_budget": 256, "anchors": 12, "block_size": 4, "layers": 2, "steps": 8, "batches_per_step": 2}
    options = sizes | FIRST_DEFAULTS | RECIPES[name]
    train(TrainConfig(target=target, data=data, out=tmp_path / "run", device="cpu", **options))
    rows = read_metrics(tmp_path / "run")
    found = {key: [row[key] for row in rows] for key in ("loss", "gradient_norm")}

    stored = json.loads(STORED.read_text())
    if os.environ.get("STORE_LOSS_CURVES"):
        stored["machine"] = describe_machine()
        stored["curves"][name] = found
        STORED.write_text(json.dumps(stored, indent=1) + "\n")
        pytest.skip("stored")
    tolerance = 0 if stored["machine"] == describe_machine() else 1e-3
    for key, wanted in stored["curves"][name].items():
        assert found[key] == pytest.approx(wanted, rel=tolerance, abs=0)
