"""What a run settles at its start, and keeps when it resumes."""

from contextlib import closing
from dataclasses import replace

import pytest

from draftline.api import train
from draftline.config import TrainConfig, read_toml
from draftline.distributed.layout import Layout
from draftline.run.job import resolve_job
from draftline.target.source import Source
from draftline.train import score
from tests.data.test_split import exchange, stored
from tests.engine.exporting import ExportingEngine
from tests.helpers import SMALL_RUN, read_metrics


@pytest.fixture
def config(target, data, tmp_path):
    (tmp_path / "run").mkdir()
    return TrainConfig(**SMALL_RUN, target=target, data=data, out=tmp_path / "run", steps=1)


def test_a_new_run_has_prompts_for_a_two_percent_error_and_an_old_one_keeps_its_split(config, tmp_path):
    job = resolve_job(config, Source.open(config), Layout(0, 1), on_gpu=False)
    documents = stored(tmp_path / "many", [exchange(10 + number) for number in range(14_000)])
    held_out = job.split_documents(documents).held_out
    assert len(score.choose_prompts(documents, held_out, score._MAX_PROMPTS["cuda"])) == 256
    former = replace(job, split="content").split_documents(documents)
    assert (len(former.held_out), len(former.training)) == (128, 14_000 - 128)


def test_the_config_file_keeps_the_number_of_the_engines_gpus(config):
    config = replace(config, features="vllm", target_ranks=2, drafter_ranks=3)
    job = resolve_job(config, Source.open(config), Layout(0, 3, engine_gpus=2), on_gpu=False)
    written = read_toml(job.folder.config, TrainConfig)
    assert (written["target_ranks"], written["drafter_ranks"]) == (2, 3)


def test_a_run_on_a_shared_engine_has_no_target_rate_and_closes_by_context(config, target, tmp_path):
    with closing(ExportingEngine(target, tmp_path / "engine")) as engine:
        result = train(replace(config, features="vllm", vllm=engine.stand_in.executable))
    (row,) = read_metrics(config.out)
    assert "target_tokens_per_second" not in row and row["drafter_waiting"] > 0
    assert result.by_context["256"].acceptance_length == result.acceptance_length
