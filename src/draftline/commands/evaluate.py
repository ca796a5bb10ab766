"""`draftline eval`: compare drafters in this process, two servers, or both."""

from dataclasses import replace

from draftline.config import EvalConfig
from draftline.data.read.prompts import read_prompts
from draftline.evaluate.local import compare_drafters
from draftline.evaluate.result import Evaluation
from draftline.evaluate.served import compare_servers


def evaluate(config: EvalConfig) -> Evaluation:
    prompts = [
        replace(row, options=config.template_variables() | row.options)
        for row in read_prompts(config.prompts, config.prompt_column)
    ]
    served = compare_servers(config, prompts) if config.server else []
    scores = compare_drafters(config, prompts) if config.drafter else []
    if not scores:
        same = served[0].same_text
        return Evaluation(
            speedup=served[0].speedup,
            speedup_measured="served",
            lossless=None if same is None else same == 1,
            prompts=len(prompts),
            drafters=[],
            served=served,
        )
    return Evaluation(
        acceptance_length=scores[0].acceptance_length,
        speedup=scores[0].speedup,
        speedup_measured="in process",
        lossless=scores[0].lossless,
        by_slot=scores[0].by_slot,
        by_source=scores[0].by_source,
        prompts=len(prompts),
        drafters=scores,
        served=served,
    )
