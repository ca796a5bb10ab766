"""The acceptance length of a finished run's export, by real decoding of held-out prompts."""

from pathlib import Path

from draftline.data.split import split_by_record
from draftline.data.store import Documents
from draftline.evaluate.decode import Answer, Sampler, decode
from draftline.evaluate.figures import acceptance_length
from draftline.evaluate.local import decoding_precision
from draftline.formats import zlab
from draftline.kernels.compiling import LOCK
from draftline.run.job import Job
from draftline.system.hardware import DTYPES, pick_device
from draftline.system.progress import advance, log
from draftline.target.hf.model import load_model
from draftline.target.source import Source

_NUM_PROMPTS = {"cuda": 12, "cpu": 4}
_MOST_NEW_TOKENS = 128


def score(job: Job, source: Source) -> float | None:
    """Each prompt is a document up to its first answer, and gets as many new tokens as the document has after it."""
    documents, device = Documents(Path(job.documents)), pick_device(job.config.device)
    training, held_out = split_by_record(documents)
    if not len(held_out):
        log.warning("With one record nothing can be held out, so the acceptance length is that on the training prompt.")
    numbers = (held_out if len(held_out) else training)[: _NUM_PROMPTS[device.type]]
    dtype = DTYPES[decoding_precision(source, device)]
    with LOCK:
        drafter, model = zlab.load(str(job.folder.drafter), device, dtype), load_model(source, device, dtype)
    answers: list[Answer] = []
    for number in numbers:
        tokens, start = documents.tokens(number).tolist(), max(1, int(documents.supervised(number).argmax()))
        room = min(_MOST_NEW_TOKENS, len(tokens) - start)
        answers.append(decode(model, drafter, tokens[:start], room, source.stop_tokens, Sampler()))
        advance("Measuring", len(answers), len(numbers), f"acceptance length {acceptance_length(answers) or 0:.3f}")
    return acceptance_length(answers)
