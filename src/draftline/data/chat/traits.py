"""Learn how a chat template treats reasoning, tool calls and the ends of turns, by rendering probe conversations.

No model is known by name. The probes hold markers that no template writes by itself, and what surrounds a marker in
the rendered text shows what the template does.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.data.chat.template import Template, encode_arguments
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import REASONING_KEYS, Message

ANSWER_MARKER = "Zq7answer"
_REASONING_MARKER = "Zq7thought"
_TOOL_MARKERS = ("zq7_first", "zq7_second")
_QUESTION: Message = {"role": "user", "content": "Zq7question"}
_ANSWER: Message = {"role": "assistant", "content": ANSWER_MARKER}
_PLAIN_KEYS = ("role", "content", "name", "tool_call_id")


class ReasoningDelimiters(NamedTuple):
    """What the target writes around its reasoning, such as `<think>` and `</think>` with their newlines."""

    opening: str  # blank if the generation prompt has opened the reasoning already
    closing: str


class ReasoningTraits(NamedTuple):
    """What a template does with an assistant's reasoning."""

    delimiters: ReasoningDelimiters | None = None  # None if the target does not reason
    is_dropped: bool = False  # the prompt opens the reasoning, but the template never writes any
    tags_are_text: bool = False  # the template knows nothing of reasoning, so `<think>` is text like any other


class ToolTraits(NamedTuple):
    """What a template does with tool calls."""

    after_call: str  # what follows a call once its result is there
    max_calls: int | None  # calls in one turn beyond this number vanish from the text
    encodes_arguments: bool  # it wants a call's arguments as a JSON string


@dataclass(frozen=True)
class TemplateTraits:
    """What one template does under one set of options."""

    reasoning: ReasoningTraits
    tools: ToolTraits
    before_answer: str  # what the target writes before an answer that has no reasoning
    after_answer: str  # what follows an answer once the user speaks again
    knows_developer: bool  # it has the `developer` role
    wants_parts: bool  # it reads content only as a list of typed parts

    def adapt(self, message: Message) -> Message:
        """A message in the form that this template wants. Raises `Unusable` if the template would lose a tool call."""
        is_plain = len(message) == 2 and message["role"] != "developer"
        if is_plain and not self.wants_parts:
            return message
        adapted: Message = {key: message[key] for key in _PLAIN_KEYS if key in message}
        if message["role"] == "developer" and not self.knows_developer:
            adapted["role"] = "system"
        if self.reasoning.delimiters and "reasoning_content" in message:
            adapted |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])  # templates differ in the key
        if message.get("tool_calls"):
            adapted["tool_calls"] = self._adapt_calls(message["tool_calls"])
        if self.wants_parts:
            return _as_parts(adapted)
        return adapted

    def _adapt_calls(self, calls: list[Any]) -> list[Any]:
        if self.tools.max_calls == 0:
            raise Unusable("the chat template cannot write tool calls")
        if self.tools.max_calls is not None and len(calls) > self.tools.max_calls:
            raise Unusable("the chat template cannot write parallel tool calls")
        if self.tools.encodes_arguments:
            return encode_arguments(calls)
        return calls


@dataclass(frozen=True)
class _Probe:
    """Renders made-up conversations under one template and one set of options."""

    template: Template
    options: dict[str, Any]
    wants_parts: bool = False

    def render(self, *replies: Message, has_tools: bool = False, add_generation_prompt: bool = False) -> str:
        """The text of a question and then `replies`. It is empty if the template refuses them."""
        messages = [_QUESTION, *replies]
        if self.wants_parts:
            messages = [_as_parts(message) for message in messages]
        tools = None
        if has_tools:
            tools = [_tool_definition(name) for name in _TOOL_MARKERS]
        try:
            return self.template.render(messages, tools, self.options, add_generation_prompt=add_generation_prompt)
        except Unusable:
            return ""


def probe_traits(template: Template, options: dict[str, Any]) -> TemplateTraits:
    """Find out what `template` does when it is given `options`."""
    probe = _Probe(template, options)
    probe_with_parts = _Probe(template, options, wants_parts=True)
    if ANSWER_MARKER not in probe.render(_ANSWER) and ANSWER_MARKER in probe_with_parts.render(_ANSWER):
        probe = probe_with_parts

    prompt = probe.render(add_generation_prompt=True)
    answered = probe.render(_ANSWER)
    before_answer = ""
    if answered.startswith(prompt):
        before_answer, _, _ = answered.removeprefix(prompt).partition(ANSWER_MARKER)
    _, _, after_answer = probe.render(_ANSWER, _QUESTION).partition(ANSWER_MARKER)
    return TemplateTraits(
        reasoning=_probe_reasoning(probe, prompt),
        tools=_probe_tools(probe),
        before_answer=before_answer,
        after_answer=after_answer,
        knows_developer="developer" in template.text,
        wants_parts=probe.wants_parts,
    )


def _probe_reasoning(probe: _Probe, prompt: str) -> ReasoningTraits:
    """Give the template an answer with reasoning, and see where that ends up after `prompt`."""
    reasoned = probe.render(_ANSWER | dict.fromkeys(REASONING_KEYS, _REASONING_MARKER))
    writes_reasoning = _REASONING_MARKER in reasoned
    if writes_reasoning and reasoned.startswith(prompt):
        opening, _, rest = reasoned.removeprefix(prompt).partition(_REASONING_MARKER)
        closing, _, _ = rest.partition(ANSWER_MARKER)
        return ReasoningTraits(ReasoningDelimiters(opening, closing))
    if prompt.rstrip().endswith("<think>"):
        return ReasoningTraits(ReasoningDelimiters("", "\n</think>\n\n"), is_dropped=True)
    if writes_reasoning:  # but not after this prompt: the options have switched thinking off
        return ReasoningTraits()
    tagged = f"<think>{_REASONING_MARKER}</think>{ANSWER_MARKER}"
    return ReasoningTraits(tags_are_text=tagged in probe.render(_ANSWER | {"content": tagged}))


def _probe_tools(probe: _Probe) -> ToolTraits:
    """Give the template a turn of one call and a turn of two, and see which calls it writes."""
    calls = [_tool_call(number, name) for number, name in enumerate(_TOOL_MARKERS)]
    encodes_arguments = not probe.render(_calling_turn(calls[:1]), has_tools=True)
    if encodes_arguments:
        calls = encode_arguments(calls)
    prompt = probe.render(has_tools=True, add_generation_prompt=True)
    one_call = probe.render(_calling_turn(calls[:1]), has_tools=True)
    two_calls = probe.render(_calling_turn(calls), has_tools=True)

    max_calls = None
    if _loses_call(one_call, prompt, _TOOL_MARKERS[0]):
        max_calls = 0
    elif _loses_call(two_calls, prompt, _TOOL_MARKERS[1]):
        max_calls = 1

    result = {"role": "tool", "content": "1", "tool_call_id": calls[0]["id"]}
    with_result = probe.render(_calling_turn(calls[:1]), result, has_tools=True)
    after_call = ""
    if with_result.startswith(one_call):
        after_call = with_result.removeprefix(one_call)
    return ToolTraits(after_call, max_calls, encodes_arguments)


def _loses_call(text: str, prompt: str, tool_name: str) -> bool:
    """Whether a rendered call is missing: `text` names the tool no more often than its definition in `prompt` does."""
    if not text:  # a template that raises an error is left to raise it again, since its own words say more than ours
        return False
    return text.count(tool_name) <= prompt.count(tool_name)


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _calling_turn(calls: list[Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _tool_call(number: int, name: str) -> dict[str, Any]:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": {"x": 1}}}


def _tool_definition(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
