"""The acceptance length of a finished run's export, by real decoding of held-out prompts."""

from pathlib import Path

from draftline.data.store import Documents
from draftline.evaluate.decode import Answer, Sampler, decode
from draftline.evaluate.figures import acceptance_length
from draftline.evaluate.local import decoding_precision
from draftline.forecast.engines import why_not_decodable
from draftline.formats import zlab
from draftline.kernels.compiling import LOCK
from draftline.run.job import Job
from draftline.system.hardware import DTYPES, describe_device, pick_device
from draftline.system.progress import advance, log
from draftline.target.hf.model import load_model
from draftline.target.source import Source

_NUM_PROMPTS = {"cuda": 12, "cpu": 4}
_MAX_NEW_TOKENS = 128


def score(job: Job, source: Source) -> float | None:
    """Decode a few held-out prompts greedily with the export, and return its acceptance length.

    Each prompt is a document up to its first answer, and gets as many new tokens as the document has after it.
    """
    documents = Documents(Path(job.documents))
    device = pick_device(job.config.device)
    if job.config.features == "vllm" and (reason := why_not_decodable(source, describe_device(device))):
        log.info(f"{reason} To measure the drafter, run `draftline eval --engine vllm`.")
        return None
    training, numbers = job.split_documents(documents)
    if not len(numbers):
        log.warning("Nothing could be held out, so the acceptance length is that on prompts that were trained on.")
        numbers = training
    numbers = numbers[: _NUM_PROMPTS[device.type]]

    dtype = DTYPES[decoding_precision(source, device)]
    with LOCK:
        drafter = zlab.load(str(job.folder.drafter), device, dtype)
        model = load_model(source, device, dtype)

    answers: list[Answer] = []
    for number in numbers:
        tokens = documents.tokens(number).tolist()
        prompt_length = max(1, int(documents.supervised(number).argmax()))
        max_new_tokens = min(_MAX_NEW_TOKENS, len(tokens) - prompt_length)
        answers.append(decode(model, drafter, tokens[:prompt_length], max_new_tokens, source.stop_tokens, Sampler()))
        advance("Measuring", len(answers), len(numbers), f"acceptance length {acceptance_length(answers) or 0:.3f}")
    return acceptance_length(answers)
