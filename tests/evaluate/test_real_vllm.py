"""`eval --engine vllm` with the real engine, and the command that it prints."""

import shlex

import pytest

from draftline.api import evaluate
from draftline.config import EvalConfig
from draftline.engine.client import LoopbackClient
from draftline.engine.metrics import parse_counters
from draftline.engine.protocol import completion_request
from draftline.engine.vllm_process import find_vllm, running_vllm
from tests import tiny


@pytest.mark.gpu
def test_vllm_accepts_what_we_do_and_the_printed_command_serves(shared_data, tmp_path):
    executable = find_vllm(None) or pytest.skip("needs vLLM")
    config = EvalConfig(
        target=tiny.SMOLLM2,
        drafter=shared_data / "specforge-drafter",
        prompts=shared_data / "eval-prompts.jsonl",
        engine="vllm",
        concurrency=(16,),
    )
    engine = evaluate(config).engine
    plain, drafter, ngram = engine.trials
    assert not engine.warnings and ngram.acceptance_length > 1
    assert 1.5 < drafter.acceptance_length <= drafter.engine_acceptance_length
    assert drafter.acceptance_length == pytest.approx(drafter.teacher_forced_acceptance_length, rel=0.03)
    assert plain.speeds[0].ms_per_step == pytest.approx(plain.speeds[0].ms_per_token, rel=0.01)

    _, _, *arguments = shlex.split(drafter.command)
    with running_vllm(executable, arguments, [None], [tmp_path / "deployed.log"], config.timeout) as (server,):
        client = LoopbackClient(server.url, server.key, config.timeout)
        client.complete(completion_request([504, 3575, 282], 32, 0.0, 0, ()))
        assert parse_counters(client.send("/metrics").decode()).num_verified > 0
