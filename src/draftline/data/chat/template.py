"""Render messages with a target's chat template, and learn the template's habits by trying it out."""

import json
from dataclasses import dataclass
from typing import Any

from draftline.data.read.faults import Unusable
from draftline.data.read.messages import REASONING_KEYS, Message

REJECTED = "rejected by the chat template"

# Words that no template writes by itself.
ANSWER, THOUGHT, _CALLS = "Zq7answer", "Zq7thought", ("zq7_first", "zq7_second")
_QUESTION: Message = {"role": "user", "content": "Zq7question"}
_REPLY: Message = {"role": "assistant", "content": ANSWER}


class Template:
    """A tokenizer's `apply_chat_template`, `encode` and `decode`.

    For the usual kind of tokenizer it holds only the Rust tokenizer and the template's text, so that a worker
    process that unpickles it need not import the tokenizer's class, and PyTorch with it.
    """

    def __init__(self, tokenizer: Any) -> None:
        is_usual = hasattr(tokenizer, "backend_tokenizer") and all(
            getattr(type(tokenizer), method).__module__.startswith("transformers.tokenization_utils")
            for method in ("apply_chat_template", "encode", "_encode_plus")
        )
        self._tokenizer = None if is_usual else tokenizer
        self._backend = tokenizer.backend_tokenizer if is_usual else None
        if self._backend is not None:  # as `tokenizer.encode` does on every call
            self._backend.no_truncation()
            self._backend.no_padding()
        self.text, self.text_with_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        self._variables = dict(tokenizer.special_tokens_map)

    def render(self, messages: list[Message], tools: Any, options: dict[str, Any], *, open_turn: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments = {"tools": tools, "add_generation_prompt": open_turn}
        try:
            if self._tokenizer is not None:
                return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments, **options)
            text = self.text_with_tools if tools else self.text
            return render_jinja_template([messages], chat_template=text, **arguments, **self._variables | options)[0][0]
        except Exception as error:  # a template is a program, and fails in all the ways that programs do
            raise Unusable(REJECTED, str(error)) from error

    def encode(self, text: str) -> list[int]:
        try:
            if self._tokenizer is not None:
                return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            assert self._backend is not None
            return self._backend.encode(text, add_special_tokens=False).ids
        except (TypeError, UnicodeError) as error:
            raise Unusable("text is not valid Unicode") from error

    def decode(self, tokens: list[int]) -> str:
        return (self._backend or self._tokenizer).decode(tokens, skip_special_tokens=False)  # type: ignore[union-attr]


@dataclass(frozen=True)
class TemplateTraits:
    """What one template does under one set of options."""

    frame: tuple[str, str] | None  # what the target writes before and after its reasoning, if it reasons
    drops_reasoning: bool  # the prompt opens the reasoning, but the template never writes any
    keeps_tags: bool  # the template knows nothing of reasoning, so `<think>` is text like any other
    lead: str  # what the target writes before an answer that has no reasoning
    after_answer: str  # what follows an answer once the user speaks again
    after_call: str  # what follows a tool call once its result is there
    most_calls: int | None  # calls in one turn beyond this number vanish from the text
    encodes_arguments: bool  # the template wants a call's arguments as a JSON string
    knows_developer: bool
    wants_parts: bool  # the template reads content only as a list of typed parts

    def spell(self, message: Message) -> Message:
        """A message as this template wants it."""
        if len(message) == 2 and message["role"] != "developer" and not self.wants_parts:
            return message
        spelt: Message = {key: message[key] for key in ("role", "content", "name", "tool_call_id") if key in message}
        if message["role"] == "developer" and not self.knows_developer:
            spelt["role"] = "system"
        if self.frame and "reasoning_content" in message:
            spelt |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if calls := message.get("tool_calls"):
            if self.most_calls is not None and len(calls) > self.most_calls:
                what = "parallel tool calls" if self.most_calls else "tool calls"
                raise Unusable(f"the chat template cannot write {what}")
            spelt["tool_calls"] = encode_arguments(calls) if self.encodes_arguments else calls
        return _as_parts(spelt) if self.wants_parts else spelt


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def encode_arguments(calls: list[Any]) -> list[Any]:
    encoded = [json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str) for call in calls]
    return [
        call | {"function": call["function"] | {"arguments": arguments}}
        for call, arguments in zip(calls, encoded, strict=True)
    ]


@dataclass(frozen=True)
class _Probe:
    template: Template
    options: dict[str, Any]
    wants_parts: bool = False

    def __call__(self, *messages: Message, has_tools: bool = False, open_turn: bool = False) -> str:
        """The text of a question and then `messages`, or none if the template refuses them."""
        spelt = [_as_parts(message) if self.wants_parts else message for message in (_QUESTION, *messages)]
        tools = [{"type": "function", "function": _tool(name)} for name in _CALLS] if has_tools else None
        try:
            return self.template.render(spelt, tools, self.options, open_turn=open_turn)
        except Unusable:
            return ""


def probe_traits(template: Template, options: dict[str, Any]) -> TemplateTraits:
    render = _Probe(template, options)
    if ANSWER not in render(_REPLY) and ANSWER in (with_parts := _Probe(template, options, True))(_REPLY):
        render = with_parts
    prompt, plain = render(open_turn=True), render(_REPLY)
    reasoned, tagged = render(_REPLY | dict.fromkeys(REASONING_KEYS, THOUGHT)), f"<think>{THOUGHT}</think>{ANSWER}"
    frame, drops_reasoning = None, False
    if THOUGHT in reasoned and reasoned.startswith(prompt):
        opening, _, rest = reasoned[len(prompt) :].partition(THOUGHT)
        frame = opening, rest.partition(ANSWER)[0]
    elif prompt.rstrip().endswith("<think>"):
        frame, drops_reasoning = ("", "\n</think>\n\n"), True
    after_call, most_calls, encodes_arguments = _learn_calls(render)
    return TemplateTraits(
        frame=frame,
        drops_reasoning=drops_reasoning,
        keeps_tags=not frame and THOUGHT not in reasoned and tagged in render(_REPLY | {"content": tagged}),
        lead=plain[len(prompt) :].partition(ANSWER)[0] if plain.startswith(prompt) else "",
        after_answer=render(_REPLY, _QUESTION).partition(ANSWER)[2],
        after_call=after_call,
        most_calls=most_calls,
        encodes_arguments=encodes_arguments,
        knows_developer="developer" in template.text,
        wants_parts=render.wants_parts,
    )


def _learn_calls(render: _Probe) -> tuple[str, int | None, bool]:
    def turn(calls: list[Any]) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": calls}

    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
        for number, name in enumerate(_CALLS)
    ]
    encodes_arguments = not render(turn(calls[:1]), has_tools=True)
    calls = encode_arguments(calls) if encodes_arguments else calls
    asked = render(has_tools=True, open_turn=True)
    one, two = render(turn(calls[:1]), has_tools=True), render(turn(calls), has_tools=True)
    continued = render(turn(calls[:1]), {"role": "tool", "content": "1", "tool_call_id": "call00000"}, has_tools=True)
    # A template that raises an error is left to raise it again, since its own words say more than ours.
    lost = [bool(text) and text.count(name) <= asked.count(name) for text, name in zip((one, two), _CALLS, strict=True)]
    after_call = continued[len(one) :] if continued.startswith(one) else ""
    return after_call, lost.index(True) if any(lost) else None, encodes_arguments


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    return {"name": name, "description": "A tool.", "parameters": parameters}
