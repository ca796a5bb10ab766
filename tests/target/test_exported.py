"""The feature source on vLLM's export, against a server that computes real hidden states and misbehaves on request."""

import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from draftline.config import TrainConfig
from draftline.engine import export_folder
from draftline.engine.vllm_process import EngineFailed
from draftline.errors import InputError, PreflightError
from draftline.system.hardware import describe_device
from draftline.target.exported.features import count_batches_in_flight
from draftline.target.exported.start import EngineGpus, connected, describe_export, running_engines
from draftline.target.features import load_target
from draftline.target.request import LoadRequest
from draftline.target.source import Source
from tests.engine.exporting import ExportingEngine
from tests.helpers import CPU, make_batch

TAPS = (1, 3, 3)  # the last layer is the drafter's and the teacher's
PROBE = make_batch([20, 5, 9], 40, 4)
BATCHES = [make_batch([30, 7 + seed], 48, 4, seed) for seed in range(5)]


class Running:
    """One engine for all tests. Each connects afresh, and counts its requests from 0."""

    def __init__(self, engine, engines, source):
        self.engine = engine
        self.engines = engines
        self.source = source

    @contextmanager
    def connect(self, fault=None, faulty=(), batches=BATCHES[:1]):
        first = len(self.engine.bodies)
        self.engine.fault = fault
        self.engine.faulty = [first + number for number in faulty]
        request = LoadRequest(self.source, TAPS, CPU, "fp32", PROBE, report_loss=True)
        with connected(self.engines, request, 60, lambda: None) as target:
            target.ask_ahead(iter(batches), token_budget=48, num_batches=2)
            yield target


@pytest.fixture(scope="module")
def running(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with closing(ExportingEngine(target, folder)) as engine:
        config = TrainConfig(target=target, data="unread", out="unwritten", vllm=engine.stand_in.executable)
        source = Source.open(config)
        plan = describe_export(source, describe_device(CPU), "fp32", TAPS, longest_document=30)
        with running_engines(config, source, plan, EngineGpus([], is_shared=True), folder / "vllm") as engines:
            yield Running(engine, engines, source)


def features_of(target, batch):
    out = torch.full((48, 3 * 64), torch.nan)
    target.write_features(batch, out)
    return out


def test_features_and_the_targets_loss_are_the_built_in_ones(running, caplog):
    caplog.set_level("INFO", "draftline")
    builtin = load_target(running.source, (1, 3), CPU, "fp32", PROBE, report_loss=True)
    with running.connect(batches=BATCHES) as target:
        for batch in BATCHES:
            wanted = torch.empty(48, 2 * 64)
            builtin.write_features(batch, wanted)
            wanted = torch.cat([wanted, wanted[:, 64:]], 1)
            torch.testing.assert_close(features_of(target, batch), wanted, rtol=1e-3, atol=1e-3)
    first, second = (line for line in caplog.messages if line.startswith("Target: next-token loss"))
    assert first == second
    assert not list(running.engines.folder.iterdir())


def test_batches_are_asked_for_ahead_but_only_as_buffers_come_free(running):
    drawn = []

    def upcoming():
        for batch in BATCHES:
            drawn.append(batch)
            yield batch

    with running.connect(batches=upcoming()) as target:
        for number, batch in enumerate(BATCHES):
            assert len(drawn) == min(number + 2, len(BATCHES))
            features_of(target, batch)


@pytest.mark.parametrize(("batch_mib", "room_mib", "wanted"), [(2400, 64000, 2), (2400, 3000, 1), (500, 64000, 4)])
def test_what_is_in_flight_is_bounded_in_bytes(batch_mib, room_mib, wanted):
    assert count_batches_in_flight(batch_mib << 20, room_mib << 20) == wanted


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("tokens", "other tokens than it was sent"),
        ("shape", r"shape \(29, 2, 64\), where \(30, 2, 64\)"),
        ("nan", "infinite or not a number"),
        ("unwritten", "failed 3 times.*missing or cut short"),
        ("elsewhere", "decoy.safetensors, which is not in"),
        ("stall", "exported nothing for 0.3 s"),
    ],
)
def test_a_bad_reply_ends_the_run(running, fault, words):
    running.engine.decoy.write_text("the user's")
    batch = make_batch([30], 48, 4)
    with running.connect(fault, range(3, 6), [batch]) as target, pytest.raises(EngineFailed, match=words):
        if fault == "stall":
            target._timeout = 0.3
        features_of(target, batch)
    assert running.engine.decoy.exists()


@pytest.mark.parametrize("fault", ["unwritten", "cut"])
def test_a_failed_write_is_asked_for_again(running, fault):
    with running.connect() as target:
        wanted = features_of(target, BATCHES[0])
    with running.connect(fault, [3, 4]) as target:
        assert torch.equal(features_of(target, BATCHES[0]), wanted)


@pytest.mark.parametrize(("fault", "check"), [("nan", "finite"), ("zero", "not zero"), ("normed", "borrowed norm")])
def test_the_preflight_finds_wrong_hidden_states(running, fault, check):
    with pytest.raises(PreflightError, match=check), running.connect(fault, range(3)):
        pass


def test_too_little_shared_memory_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"/dev/shm, which has .* GiB free.*--shm-size"):
        export_folder.room_for_files(shutil.disk_usage("/dev/shm").total)


def test_the_files_go_even_if_this_process_is_killed():
    script = (
        "import os; from draftline.engine.export_folder import export_folder\n"
        "with export_folder() as folder:\n"
        "    (folder / 'unread').touch(); print(folder, flush=True); os.kill(os.getpid(), 9)"
    )
    folder = Path(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip())
    assert folder.parent == export_folder.MEMORY_FILE_SYSTEM
    deadline = time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not folder.exists()
