"""The saving that `plan` and `train` promise for FP8."""

import pytest

from draftline.api import plan
from draftline.config import PlanConfig
from draftline.report.forecast import describe_bill
from tests.commands.test_plan import large  # noqa: F401


def test_the_saving_is_that_of_a_plan_with_the_named_flags(large):  # noqa: F811
    plain = plan(PlanConfig(**large, card="h200"))
    assert plain.fp8_saving.options == ["--precision fp8", "--target-precision fp8"]
    assert "--precision fp8 --target-precision fp8 would save about" in describe_bill(plain)
    in_fp8 = plan(PlanConfig(**large, card="h200", precision="fp8", target_precision="fp8"))
    assert in_fp8.fp8_saving is None
    assert plain.fp8_saving.share == pytest.approx(1 - in_fp8.recommended.hours / plain.recommended.hours, abs=0.01)


def test_nothing_is_promised_on_a_gpu_without_fp8(large):  # noqa: F811
    forecast = plan(PlanConfig(**large, card="a100", gpus=4))
    assert forecast.recommended and forecast.fp8_saving is None
