"""Separate an assistant's reasoning from its answer, in the user's data and in what the target generates."""

from draftline.data.chat.traits import TemplateTraits
from draftline.data.read.messages import Message

_USUAL_TAGS = ("<think>", "</think>")


def extract_tagged_reasoning(message: Message, traits: TemplateTraits, previous_role: str) -> Message:
    """Move an answer's reasoning from its tags into its own field, where the template looks for it.

    An answer that ends within its reasoning is marked as cut, so that no closing tag is made up for it.
    """
    content = message["content"]
    if "reasoning_content" in message:
        if not content.strip() and "tool_calls" not in message:
            return message | {"finish_reason": "length"}
        return message

    if ">" not in content and "]" not in content:  # it has no tag at all, which is far quicker to see
        return message
    is_opened = previous_role in traits.reasoning.opened_after
    for opening, closing in _known_tags(traits):
        # Without an opening tag from either side, only a closing tag on a line of its own ends reasoning.
        reasoning, found, answer = content.partition(closing if is_opened else f"\n{closing}")
        if content.lstrip().startswith(opening):
            reasoning, found, answer = content.lstrip().removeprefix(opening).partition(closing)
            if not found and "tool_calls" not in message:
                message = message | {"finish_reason": "length"}
        elif not found or opening in reasoning:
            continue
        if traits.reasoning.tags_are_text:
            return message
        return _with_reasoning(message, reasoning, answer)
    return message


def parse_generated_text(text: str, traits: TemplateTraits, previous_role: str, *, is_cut: bool) -> Message:
    """The message that the target wrote as `text`, with its reasoning in its own field, as an engine returns it."""
    without_reasoning: Message = {"role": "assistant", "content": text.removeprefix(traits.before_answer)}
    delimiters = traits.reasoning.delimiters
    if delimiters is None:
        return without_reasoning
    opening = delimiters.tag
    if previous_role in traits.reasoning.opened_after:
        opening = ""
    closing = delimiters.closing.strip()
    if not text.lstrip().startswith(opening):
        return without_reasoning

    if closing and closing in text:
        reasoning, _, content = text.partition(closing)
    elif is_cut or opening:  # the reasoning was opened and never closed
        reasoning = text
        content = ""
    else:  # the prompt opened it, but the target went straight to a whole answer
        return without_reasoning
    return _with_reasoning({"role": "assistant"}, reasoning.lstrip().removeprefix(opening), content)


def _known_tags(traits: TemplateTraits) -> list[tuple[str, str]]:
    """The opening and closing tags that data may have: the usual ones, and the template's own."""
    delimiters = traits.reasoning.delimiters
    if delimiters is None or not delimiters.tag or not delimiters.closing.strip():
        return [_USUAL_TAGS]
    return [_USUAL_TAGS, (delimiters.tag, delimiters.closing.strip())]


def _with_reasoning(message: Message, reasoning: str, content: str) -> Message:
    message = message | {"content": content.lstrip("\n")}
    if reasoning := reasoning.strip("\n"):
        message["reasoning_content"] = reasoning
    return message
