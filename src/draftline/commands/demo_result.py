"""What `draftline demo` returns, and what it says of its drafter."""

from dataclasses import dataclass

from draftline.evaluate.result import Evaluation
from draftline.run.result import TrainResult


@dataclass(frozen=True, kw_only=True)
class DemoResult(TrainResult):
    """The result of `train`, but with every figure measured on the test prompts."""

    speedup: float  # of decoding in this process, one prompt at a time
    lossless: bool | None  # every answer equals the one without a drafter


def with_test_figures(trained: TrainResult, tested: Evaluation) -> DemoResult:
    """Replace the closing figures of `train`, which are those of the prompts that chose the exported step."""
    assert tested.ngram is not None
    return DemoResult(
        drafter=trained.drafter,
        report=trained.report,
        steps=trained.steps,
        serve_commands=trained.serve_commands,
        acceptance_length=tested.acceptance_length,
        acceptance_interval=tested.acceptance_interval,
        ngram_acceptance_length=tested.ngram.acceptance_length,
        prompts=tested.prompts,
        by_context=tested.by_context,
        speedup=tested.speedup,
        lossless=tested.lossless,
    )


def describe_gain(result: DemoResult) -> str:
    """Write what the drafter gains over n-gram drafting and over no drafter, and how far that carries."""
    assert result.acceptance_length is not None
    assert result.ngram_acceptance_length is not None
    ratio = result.acceptance_length / result.ngram_acceptance_length
    texts = "the same text" if result.lossless else "a text that DIFFERS"
    lines = [
        f"On {result.prompts} unseen test prompts:",
        f"  Acceptance length: {result.acceptance_length:.2f}, "
        f"which is {ratio:.2f}x n-gram drafting's {result.ngram_acceptance_length:.2f}",
        f"  Measured speed-up of decoding in this process: {result.speedup:.2f}x, with {texts}",
        "The job is narrow, and on other prompts this drafter gains little or nothing.",
        "A drafter for general use takes thousands of answers and a GPU.",
    ]
    return "\n".join(lines)
