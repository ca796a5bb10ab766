"""The acceptance length of a finished run's export, on the target's own greedy answers to held-out prompts."""

from pathlib import Path
from typing import Any

import numpy as np

from draftline.data.split import MAX_HELD_OUT
from draftline.data.store import Documents
from draftline.drafter.model import Drafter
from draftline.evaluate.batched import Budget, Prompt, Replays, answer_and_replay
from draftline.evaluate.decode import Sampler, decode
from draftline.evaluate.figures import acceptance_interval, acceptance_length
from draftline.evaluate.local import decoding_precision
from draftline.forecast.engines import why_not_decodable
from draftline.formats import zlab
from draftline.kernels.compiling import LOCK
from draftline.run.job import Job
from draftline.run.result import ClosingScore
from draftline.system.hardware import DTYPES, describe_device, pick_device
from draftline.system.progress import log
from draftline.target.hf.model import load_model
from draftline.target.source import Source

# Prompts differ by about 28% in acceptance length, so a standard error below 2% takes about 200 of them.
_MAX_PROMPTS = {"cuda": MAX_HELD_OUT, "cpu": 4}
_BUDGET = Budget(batch_prompts=64, batch_tokens=32768, seconds=75)
_MAX_UNBATCHED = 4  # prompts; so small a batch saves less than the replay costs
_MAX_NEW_TOKENS = 128


def score(job: Job, source: Source) -> ClosingScore:
    """Measure the export, and n-gram drafting, on as many held-out prompts as there are and the budget allows."""
    documents = Documents(Path(job.documents))
    device = pick_device(job.config.device)
    if job.config.features == "vllm" and (reason := why_not_decodable(source, describe_device(device))):
        log.info(f"{reason} To measure the drafter, run `draftline eval --engine vllm`.")
        return ClosingScore()
    training, numbers = job.split_documents(documents)
    if not len(numbers):
        log.warning("Nothing could be held out, so the acceptance length is that on prompts that were trained on.")
        numbers = training
    prompts = choose_prompts(documents, numbers, _MAX_PROMPTS[device.type])

    dtype = DTYPES[decoding_precision(source, device)]
    with LOCK:
        drafter = zlab.load(str(job.folder.drafter), device, dtype)
        model = load_model(source, device, dtype)

    if len(prompts) <= _MAX_UNBATCHED:
        replays = _decode_one_by_one(model, drafter, prompts, source)
    else:
        replays = answer_and_replay(model, drafter, prompts, source.stop_tokens, _BUDGET)
    return ClosingScore(
        acceptance_length=acceptance_length(replays.drafter),
        acceptance_interval=acceptance_interval(replays.drafter),
        ngram_acceptance_length=acceptance_length(replays.ngram),
        prompts=len(replays.drafter),
        by_context=replays.by_context(prompts),
    )


def _decode_one_by_one(model: Any, drafter: Drafter, prompts: list[Prompt], source: Source) -> Replays:
    replays = Replays([], [])
    for prompt in prompts:
        answer = decode(model, drafter, prompt.tokens, prompt.max_new_tokens, source.stop_tokens, Sampler())
        replays.add(prompt, answer, num_prompts=len(prompts))
    return replays


def choose_prompts(documents: Documents, numbers: np.ndarray, max_prompts: int) -> list[Prompt]:
    """Prompts from the documents `numbers`, in a fixed random order, so that any first few are a fair sample.

    Each is a document up to its first answer, and gets as many new tokens as the document has after it. A repeated
    prompt, or a second one from a record, would make the interval too narrow.
    """
    _, first_of_each_record = np.unique(documents.records[numbers], return_index=True)
    prompts: dict[tuple[int, ...], Prompt] = {}
    for number in np.random.RandomState(0).permutation(numbers[first_of_each_record]):
        tokens = documents.tokens(number).tolist()
        prompt_length = max(1, int(documents.supervised(number).argmax()))
        max_new_tokens = min(_MAX_NEW_TOKENS, len(tokens) - prompt_length)
        prompt = Prompt(tokens[:prompt_length], max(1, max_new_tokens))
        prompts.setdefault(tuple(prompt.tokens), prompt)
        if len(prompts) == max_prompts:
            break
    return list(prompts.values())
