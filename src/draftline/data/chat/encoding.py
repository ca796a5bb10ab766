"""Tokenise a conversation's prompts and answers, without going over the same text again for each turn."""

from functools import lru_cache

from draftline.data.chat.template import Template

_CONTEXT_CHARACTERS = 16  # of the prompt, which are tokenised with an answer
_CHARACTERS_PER_TOKEN = 16  # a generous guess, which is checked
_SPARE_TOKENS = 32  # the last tokens of a text that was cut short may differ from those of the whole


class PromptEncoder:
    """The tokens of one prompt after another, each as if it had been tokenised in one piece.

    A tokenizer first splits a text at its special tokens. So where two prompts agree up to such a token, their tokens
    before it agree too, and only the rest is tokenised. That is tried at the last such token of the prompt before, for
    a conversation's next turn, and then at its first, for the next conversation under the same system prompt.
    """

    def __init__(self, template: Template, boundaries: dict[int, str]) -> None:
        self.tokens: list[int] = []  # of the latest prompt: all of them, or more than its `max_length`
        self._template = template
        self._boundaries = boundaries  # special tokens at which to start again, and their text
        self._text = ""
        self._is_whole = True  # `tokens` are all of the text's

    def advance(self, text: str, max_length: int) -> int:
        """Move on to the prompt `text`. Returns how many of `tokens` are known to have stayed as they were."""
        num_kept, position = self._find_restart(text)
        rest = encode_start(self._template, text[position:], max(max_length - num_kept, 0))
        self.tokens[num_kept:] = rest
        self._text = text
        self._is_whole = len(self.tokens) < max_length
        return num_kept

    def _find_restart(self, text: str) -> tuple[int, int]:
        """A place up to which `text` agrees with the last prompt, in tokens and in characters."""
        if not self._is_whole:
            return 0, 0
        indices = range(len(self.tokens))
        for order, find in ((reversed(indices), self._text.rfind), (indices, self._text.find)):
            for index in order:
                boundary = self._boundaries.get(self.tokens[index])
                if boundary is None:
                    continue
                position = find(boundary)
                if position > 0 and text.startswith(self._text[: position + len(boundary)]):
                    return index, position
                break
        return 0, 0


def encode_answer(template: Template, prompt_text: str, text: str, max_length: int) -> list[int]:
    """Tokenise an answer as a continuation, since some tokenizers put a space before the start of a text."""
    context_text = prompt_text[-_CONTEXT_CHARACTERS:]
    context = _encode_context(template, context_text)
    tokens = encode_start(template, context_text + text, max_length + len(context))
    if tuple(tokens[: len(context)]) == context:
        return tokens[len(context) :]
    # A token spans the boundary in the joined text, but the target starts a new one when it answers.
    return encode_start(template, text, max_length)


def encode_start(template: Template, text: str, num_tokens: int) -> list[int]:
    """The tokens of `text`, or more than `num_tokens` of the first. A huge text would take gigabytes whole."""
    enough_characters = (num_tokens + 2 * _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
    if len(text) > enough_characters:
        tokens = template.encode(text[:enough_characters])
        if len(tokens) > num_tokens + _SPARE_TOKENS:
            return tokens
    return template.encode(text)


@lru_cache(maxsize=4)
def _encode_context(template: Template, text: str) -> tuple[int, ...]:
    """The tokens of the end of a prompt. That is mostly the generation prompt, and so the same every time."""
    return tuple(template.encode(text))
