"""Render messages with a target's chat template, and go between text and tokens."""

import json
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message

REJECTED = "rejected by the chat template"


class Template:
    """A tokenizer's `apply_chat_template`, `encode` and `decode`.

    For a standard tokenizer it holds only the Rust tokenizer and the template's text, so that a worker process that
    unpickles it need not import the tokenizer's class, and PyTorch with it. Any other tokenizer is held whole.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.text: str = tokenizer.get_chat_template()
        self.text_with_tools: str = tokenizer.get_chat_template(tools=[{}])  # some models have a second template
        self.bos_token = str(tokenizer.special_tokens_map.get("bos_token") or "")
        # Every variable is copied for every rendering, so only those that the template names are passed.
        source = self.text + self.text_with_tools
        self._special_tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if name in source}
        self._is_standard = _is_standard(tokenizer)
        self._tokenizer = tokenizer
        if self._is_standard:
            self._tokenizer = tokenizer.backend_tokenizer
            # transformers' `encode` does this on every call.
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def render(
        self, messages: list[Message], tools: Any, options: dict[str, Any], *, add_generation_prompt: bool
    ) -> str:
        """The text of `messages`, with `options` as the template's variables. Raises `Unusable` if it refuses them."""
        render_jinja_template = _import_renderer()
        arguments = {"tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            if not self._is_standard:
                return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments, **options)
            template = self.text
            if tools:
                template = self.text_with_tools
            variables = self._special_tokens | options
            texts, _ = render_jinja_template([messages], chat_template=template, **arguments, **variables)
            return texts[0]
        except Exception as error:  # a template is a program, and fails in all the ways that programs do
            raise Unusable(REJECTED, str(error)) from error

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`. None are added, since the template writes its own special tokens."""
        try:
            if self._is_standard:
                return self._tokenizer.encode(text, add_special_tokens=False).ids
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except (TypeError, UnicodeError) as error:
            raise Unusable("text is not valid Unicode") from error

    def decode(self, tokens: list[int]) -> str:
        """The text of `tokens`, special ones included."""
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def find_boundaries(self, tokens: Collection[int]) -> dict[int, str]:
        """Those of `tokens` at whose text the tokenizer always splits, whatever surrounds it, each with that text."""
        if not self._is_standard:
            return {}
        added = self._tokenizer.get_added_tokens_decoder()
        boundaries = {}
        for number in added.keys() & tokens:
            token = added[number]
            is_part_of_another = sum(token.content in other.content for other in added.values()) > 1
            if not (token.normalized or token.single_word or token.lstrip or is_part_of_another):
                boundaries[number] = token.content
        return boundaries


@cache
def _import_renderer() -> Callable[..., Any]:
    """transformers' renderer. Importing it is slow, and the statement is too costly to repeat for each rendering."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def _is_standard(tokenizer: Any) -> bool:
    """Whether a tokenizer is a Rust one whose class overrides neither rendering nor encoding."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    methods = [getattr(type(tokenizer), name) for name in ("apply_chat_template", "encode", "_encode_plus")]
    return all(method.__module__.startswith("transformers.tokenization_utils") for method in methods)


def encode_arguments(calls: list[Any]) -> list[Any]:
    """Tool calls with their arguments as JSON strings, as OpenAI's API and some templates want them."""
    encoded = []
    for call in calls:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        function = call["function"] | {"arguments": arguments}
        encoded.append(call | {"function": function})
    return encoded
