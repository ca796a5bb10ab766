"""Speculative decoding and its figures."""

from draftline.evaluate.command import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
