"""`draftline eval`: compare drafters in this process, in vLLM servers of our own, or on two given servers."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from draftline.config import EvalConfig
from draftline.data.read.conversations import Conversation
from draftline.data.read.prompts import read_prompts
from draftline.evaluate.in_engine import compare_in_vllm
from draftline.evaluate.local import Scores, compare_drafters
from draftline.evaluate.result import Evaluation
from draftline.evaluate.served import Served, compare_servers
from draftline.report.publish import publish_served
from draftline.report.served import RunDrafter, find_run_drafters


def evaluate(config: EvalConfig) -> Evaluation:
    """Decode the prompts with drafters and without, and compare."""
    prompts = _read_prompts(config)
    if config.engine == "vllm":
        return _evaluate_in_vllm(config, prompts)
    served: list[Served] = []
    if config.server:
        served = compare_servers(config, prompts)
    if not config.drafter:
        return _summarise_servers(served, len(prompts))
    return _summarise_drafters(compare_drafters(config, prompts), served, len(prompts))


def _evaluate_in_vllm(config: EvalConfig, prompts: list[Conversation]) -> Evaluation:
    """Measure the servers, and tell each run whose drafter was among them."""
    run_drafters = find_run_drafters(config)
    result = compare_in_vllm(config, prompts, partial(_make_logs_folder, run_drafters))
    for run_drafter in run_drafters:
        publish_served(run_drafter, result)
    return result


def _make_logs_folder(run_drafters: list[RunDrafter]) -> Path:
    """The logs/ of the first run in which we may write, or else a temporary folder that is kept."""
    for run_drafter in run_drafters:
        logs = run_drafter.folder.logs
        if os.access(logs, os.W_OK):
            return logs
    return Path(tempfile.mkdtemp(prefix="draftline-eval-"))


def _read_prompts(config: EvalConfig) -> list[Conversation]:
    """A prompt's own template options take precedence over --template-options."""
    options = config.template_variables()
    prompts = read_prompts(config.prompts, config.prompt_column)
    return [replace(prompt, options=options | prompt.options) for prompt in prompts]


def _summarise_servers(served: list[Served], num_prompts: int) -> Evaluation:
    first = served[0]
    return Evaluation(
        speedup=first.speedup,
        speedup_measured="served",
        lossless=None if first.same_text is None else first.same_text == 1,
        prompts=num_prompts,
        drafters=[],
        served=served,
    )


def _summarise_drafters(scores: Scores, served: list[Served], num_prompts: int) -> Evaluation:
    first = scores.drafters[0]
    return Evaluation(
        acceptance_length=first.acceptance_length,
        acceptance_interval=first.acceptance_interval,
        speedup=first.speedup,
        speedup_measured="in process",
        lossless=first.lossless,
        by_slot=first.by_slot,
        by_source=first.by_source,
        by_context=first.by_context,
        prompts=num_prompts,
        drafters=scores.drafters,
        served=served,
        ngram=scores.ngram,
    )
