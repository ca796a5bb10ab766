"""`draftline eval`: compare drafters in this process, two servers, or both."""

from dataclasses import replace

from draftline.config import EvalConfig
from draftline.data.read.conversations import Conversation
from draftline.data.read.prompts import read_prompts
from draftline.evaluate.local import Score, compare_drafters
from draftline.evaluate.result import Evaluation
from draftline.evaluate.served import Served, compare_servers


def evaluate(config: EvalConfig) -> Evaluation:
    """Decode the prompts with drafters and without, and compare."""
    prompts = _read_prompts(config)
    served: list[Served] = []
    if config.server:
        served = compare_servers(config, prompts)
    if not config.drafter:
        return _summarise_servers(served, len(prompts))
    return _summarise_drafters(compare_drafters(config, prompts), served, len(prompts))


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


def _summarise_drafters(scores: list[Score], served: list[Served], num_prompts: int) -> Evaluation:
    first = scores[0]
    return Evaluation(
        acceptance_length=first.acceptance_length,
        speedup=first.speedup,
        speedup_measured="in process",
        lossless=first.lossless,
        by_slot=first.by_slot,
        by_source=first.by_source,
        prompts=num_prompts,
        drafters=scores,
        served=served,
    )
