"""Tell the user when the target's own loss shows that it did not write the answers that a run trains on."""

import math

import numpy as np
import torch

from draftline.data.schedule import Batch
from draftline.data.store import Documents
from draftline.generate.cost import AnswerWork, builtin_seconds, vllm_seconds
from draftline.run.job import Job
from draftline.system.hardware import describe_device
from draftline.system.progress import log
from draftline.target.preflight import TargetLoss, probe_with_sample
from draftline.target.serving import describe_served_model
from draftline.target.source import Source

# In nats, on the probe's sample. For SmolLM2-135M, 999 in 1,000 samples of its greedy answers are under 0.75, and 97 in
# 100 samples of other models' and people's answers are over this. A larger model finds its own answers likelier still.
_MAX_OWN_LOSS = 0.9


def authorship_probe(job: Job, documents: Documents) -> Batch | None:
    """A probe on which the target's loss tells who wrote the answers. None if that is known, or cannot be told.

    Answers that were sampled have as high a loss as another author's.
    """
    if job.recipe.answers == "foreign" or job.config.regenerate or job.config.temperature:
        return None
    return probe_with_sample(documents)


def warn_if_foreign(loss: TargetLoss, source: Source, documents: Documents, device: torch.device) -> None:
    """Name both remedies with their cost, if `loss`, which is that on `authorship_probe`, is too high."""
    if loss.is_near_guessing or loss.mean <= _MAX_OWN_LOSS:  # the first has a warning of its own
        return
    log.warning(
        f"The target does not seem to have written these answers: its loss on them is {loss.mean:.2f}, and on its own "
        f"greedy ones it is usually under {_MAX_OWN_LOSS}. Unless it sampled them, a new run with one of these gives a "
        "better drafter:\n"
        f"  --regenerate is best, and first writes {_describe_regenerating(source, documents, device)}.\n"
        "  --answers foreign gives part of that gain and writes nothing, but a step takes about 10 to 20% longer."
    )


def _describe_regenerating(source: Source, documents: Documents, device: torch.device) -> str:
    """The tokens and the time of new answers that are as long as the present ones."""
    num_answer_tokens = np.count_nonzero(documents.all_supervised)
    num_prompt_tokens = len(documents.all_tokens) - num_answer_tokens
    work = AnswerWork(len(documents), num_prompt_tokens / len(documents), num_answer_tokens / len(documents))
    model = describe_served_model(source)
    hardware = describe_device(device)
    if hardware.is_gpu:
        num_gpus = torch.cuda.device_count()
        seconds = num_gpus * vllm_seconds(work, model, hardware, None, num_gpus)
        unit = "GPU-min with vLLM"
    else:
        seconds = builtin_seconds(work, model, hardware, None)
        unit = "min on this CPU"
    return f"about {num_answer_tokens:,} tokens, in about {math.ceil(seconds / 60):,} {unit}"
