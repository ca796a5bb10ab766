"""Separate an assistant's reasoning from its answer, in the user's data and in what the target generates."""

import re

from draftline.data.chat.traits import TemplateTraits
from draftline.data.read.messages import Message

_TAGGED_REASONING = re.compile(
    r"""
    (?:
        \s*+ <think> (?P<opened_here>.*?) (?:</think>|\Z)       # a cut answer has no closing tag
      | (?P<opened_by_prompt>(?:(?!<think>).)*?) \n</think>
    )
    (?P<content>.*)
    """,
    re.DOTALL | re.VERBOSE,
)


def extract_tagged_reasoning(message: Message, traits: TemplateTraits) -> Message:
    """Move reasoning from `<think>` tags into its own field, where the template looks for it."""
    if message["role"] != "assistant" or traits.reasoning.tags_are_text or "reasoning_content" in message:
        return message
    if "think>" not in message["content"]:  # far quicker than the pattern
        return message
    match = _TAGGED_REASONING.match(message["content"])
    if match is None:
        return message
    untagged = message | {"content": match["content"].lstrip("\n")}
    reasoning = (match["opened_here"] or match["opened_by_prompt"] or "").strip("\n")
    if reasoning:
        untagged["reasoning_content"] = reasoning
    return untagged


def parse_generated_text(text: str, traits: TemplateTraits, *, is_cut: bool) -> Message:
    """The message that the target wrote as `text`, with its reasoning in its own field, as an engine returns it."""
    without_reasoning: Message = {"role": "assistant", "content": text.removeprefix(traits.before_answer)}
    if traits.reasoning.delimiters is None:
        return without_reasoning
    opening = traits.reasoning.delimiters.opening.strip()
    closing = traits.reasoning.delimiters.closing.strip()
    if not text.lstrip().startswith(opening):
        return without_reasoning

    if closing and closing in text:
        reasoning, _, content = text.partition(closing)
    elif is_cut or opening:  # the reasoning was opened and never closed
        reasoning = text
        content = ""
    else:  # the prompt opened it, but the target went straight to a whole answer
        return without_reasoning

    message: Message = {"role": "assistant", "content": content.lstrip("\n")}
    reasoning = reasoning.lstrip().removeprefix(opening).strip("\n")
    if reasoning:
        message["reasoning_content"] = reasoning
    return message
