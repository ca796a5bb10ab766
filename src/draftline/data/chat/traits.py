"""Learn how a chat template treats reasoning, tool calls and the ends of turns, by rendering probe conversations."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.data.chat.probe import (
    ANSWER,
    ANSWER_MARKER,
    QUESTION,
    REASONING_MARKER,
    RESULT,
    TOOL_MARKERS,
    Probe,
    as_parts,
    calling_turn,
    tool_calls,
)
from draftline.data.chat.template import Template, encode_arguments
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message
from draftline.data.read.parts import REASONING_KEYS

_PLAIN_KEYS = ("role", "content", "name", "tool_call_id")
_INSTRUCTIONS = ({"role": "system", "content": "Zq7system"}, {"role": "developer", "content": "Zq7developer"})
_REASONING = dict.fromkeys(REASONING_KEYS, REASONING_MARKER)
_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])[^<>\[\]]*\Z")
# `<think>`, `<thought>`, `<seed:think>`, `[THINK]` and the like. The closing tag is the same with a slash.
_OPEN_REASONING_TAG = re.compile(r"[<\[][\w:]*(think|thought|reason)\w*[>\]]\Z", re.IGNORECASE)


class ReasoningDelimiters(NamedTuple):
    """What the target writes around its reasoning, such as `<think>` and `</think>` with their newlines."""

    opening: str  # blank if the prompt of a question has opened the reasoning already
    closing: str
    tag: str  # what opens the reasoning, whoever writes it, without whitespace

    def is_opened_by(self, prompt: str) -> bool:
        """Whether `prompt` leaves the target within its reasoning."""
        return prompt.rstrip().endswith(self.tag)


class ReasoningTraits(NamedTuple):
    """What a template does with an assistant's reasoning."""

    delimiters: ReasoningDelimiters | None = None  # None if the target does not reason
    opened_after: tuple[str, ...] = ()  # the roles after whose message the prompt opens the reasoning
    tags_are_text: bool = False  # the template knows nothing of reasoning, so `<think>` is text like any other


class ToolTraits(NamedTuple):
    """What a template does with tools and their calls."""

    after_call: str  # what follows a call once its result is there
    max_calls: int | None  # calls in one turn beyond this number vanish from the text
    encodes_arguments: bool  # it wants a call's arguments as a JSON string
    writes_definitions: bool


@dataclass(frozen=True)
class TemplateTraits:
    """What one template does under one set of options."""

    reasoning: ReasoningTraits
    tools: ToolTraits
    before_answer: str  # what the target writes before an answer that has no reasoning
    after_answer: str  # what follows an answer once the user speaks again
    knows_developer: bool  # it has the `developer` role
    writes_both_instructions: bool  # a developer's message after a system message is neither lost nor refused
    wants_parts: bool  # it reads content only as a list of typed parts

    def adapt(self, message: Message) -> Message:
        """A message in the form that this template wants. Raises `Unusable` if the template would lose a tool call."""
        if len(message) == 2 and not self.wants_parts:
            return message
        adapted: Message = {key: message[key] for key in _PLAIN_KEYS if key in message}
        if self.reasoning.delimiters and "reasoning_content" in message:
            adapted |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])  # templates differ in the key
        if message.get("tool_calls"):
            adapted["tool_calls"] = self._adapt_calls(message["tool_calls"])
        if self.wants_parts:
            return as_parts(adapted)
        return adapted

    def place_instructions(self, adapted: list[Message]) -> list[Message]:
        """Give a developer's message to a template that has no place for it, as vLLM does.

        It and all system messages become one system message, which comes first, with blank lines between them.
        """
        instructions = [message for message in adapted if message["role"] in ("system", "developer")]
        if all(message["role"] == "system" for message in instructions):
            return adapted
        if self.knows_developer and (len(instructions) == 1 or self.writes_both_instructions):
            return adapted
        texts = [message["content"] for message in instructions]
        if self.wants_parts:
            texts = [parts[0]["text"] for parts in texts]
        system = self.adapt({"role": "system", "content": "\n\n".join(filter(None, texts))})
        return [system, *(message for message in adapted if message["role"] not in ("system", "developer"))]

    def _adapt_calls(self, calls: list[Any]) -> list[Any]:
        if self.tools.max_calls == 0:
            raise Unusable("the chat template cannot write tool calls")
        if self.tools.max_calls is not None and len(calls) > self.tools.max_calls:
            raise Unusable("the chat template cannot write parallel tool calls")
        if self.tools.encodes_arguments:
            return encode_arguments(calls)
        return calls


def probe_traits(template: Template, options: dict[str, Any]) -> TemplateTraits:
    """Find out what `template` does when it is given `options`."""
    probe = Probe(template, options)
    probe_with_parts = Probe(template, options, wants_parts=True)
    if ANSWER_MARKER not in probe.render(ANSWER) and ANSWER_MARKER in probe_with_parts.render(ANSWER):
        probe = probe_with_parts

    prompt = probe.render(add_generation_prompt=True)
    answered = probe.render(ANSWER)
    before_answer = ""
    if answered.startswith(prompt):
        before_answer, _, _ = answered.removeprefix(prompt).partition(ANSWER_MARKER)
    _, _, after_answer = probe.render(ANSWER, QUESTION).partition(ANSWER_MARKER)
    instructed = probe.render(before=_INSTRUCTIONS)
    tools = _probe_tools(probe)
    return TemplateTraits(
        reasoning=_probe_reasoning(probe, prompt, tools),
        tools=tools,
        before_answer=before_answer,
        after_answer=after_answer,
        knows_developer="developer" in template.text,
        writes_both_instructions=all(message["content"] in instructed for message in _INSTRUCTIONS),
        wants_parts=probe.wants_parts,
    )


def _probe_reasoning(probe: Probe, prompt: str, tools: ToolTraits) -> ReasoningTraits:
    """Give the template an answer with reasoning, and see where that ends up after `prompt`."""
    calls = tool_calls()[:1]
    if tools.encodes_arguments:
        calls = encode_arguments(calls)
    call = calling_turn(calls)
    prompts = {"user": prompt, "tool": probe.render(call, RESULT, has_tools=True, add_generation_prompt=True)}

    reasoned = probe.render(ANSWER | _REASONING)
    delimiters = (
        _delimiters_in_answer(prompt, reasoned)
        or _delimiters_of_open_tag(prompts["user"])
        or _delimiters_in_call(probe, call, prompts["tool"])
        or _delimiters_of_open_tag(prompts["tool"])
    )
    if delimiters:
        opened_after = tuple(role for role, text in prompts.items() if delimiters.is_opened_by(text))
        return ReasoningTraits(delimiters, opened_after)
    if REASONING_MARKER in reasoned:  # but not after this prompt: the options have switched thinking off
        return ReasoningTraits()
    tagged = f"<think>{REASONING_MARKER}</think>{ANSWER_MARKER}"
    return ReasoningTraits(tags_are_text=tagged in probe.render(ANSWER | {"content": tagged}))


def _delimiters_in_answer(prompt: str, reasoned: str) -> ReasoningDelimiters | None:
    """The delimiters of a template that writes an answer's reasoning."""
    if REASONING_MARKER not in reasoned or not reasoned.startswith(prompt):
        return None
    opening, _, rest = reasoned.removeprefix(prompt).partition(REASONING_MARKER)
    closing, _, _ = rest.partition(ANSWER_MARKER)
    tag = opening.strip()
    if not tag and (match := _LAST_TAG.search(prompt.rstrip())):
        tag = match[0]
    return ReasoningDelimiters(opening, closing, tag)


def _delimiters_of_open_tag(prompt: str) -> ReasoningDelimiters | None:
    """The delimiters of a template whose prompt opens the reasoning, but which never writes any."""
    match = _OPEN_REASONING_TAG.search(prompt.rstrip())
    if match is None:
        return None
    tag = match[0]
    return ReasoningDelimiters("", f"\n{tag[0]}/{tag[1:]}\n\n", tag)


def _delimiters_in_call(probe: Probe, call: Message, result_prompt: str) -> ReasoningDelimiters | None:
    """The delimiters of a template that writes reasoning only before a call, and opens it after the result."""
    prompt = probe.render(has_tools=True, add_generation_prompt=True)
    call_text = probe.render(call, has_tools=True).removeprefix(prompt)
    reasoned = probe.render(call | _REASONING, has_tools=True)
    opening, found, rest = reasoned.removeprefix(prompt).partition(REASONING_MARKER)
    delimiters = ReasoningDelimiters(opening, rest.removesuffix(call_text), opening.strip())
    if found and rest.endswith(call_text) and delimiters.tag and delimiters.is_opened_by(result_prompt):
        return delimiters
    return None


def _probe_tools(probe: Probe) -> ToolTraits:
    """Give the template a turn of one call and a turn of two, and see which calls it writes."""
    calls = tool_calls()
    encodes_arguments = not probe.render(calling_turn(calls[:1]), has_tools=True)
    if encodes_arguments:
        calls = encode_arguments(calls)
    prompt = probe.render(has_tools=True, add_generation_prompt=True)
    one_call = probe.render(calling_turn(calls[:1]), has_tools=True)
    two_calls = probe.render(calling_turn(calls), has_tools=True)

    max_calls = None
    if _loses_call(one_call, prompt, TOOL_MARKERS[0]):
        max_calls = 0
    elif _loses_call(two_calls, prompt, TOOL_MARKERS[1]):
        max_calls = 1

    with_result = probe.render(calling_turn(calls[:1]), RESULT, has_tools=True)
    after_call = ""
    if with_result.startswith(one_call):
        after_call = with_result.removeprefix(one_call)
    return ToolTraits(after_call, max_calls, encodes_arguments, writes_definitions=TOOL_MARKERS[0] in prompt)


def _loses_call(text: str, prompt: str, tool_name: str) -> bool:
    """Whether a rendered call is missing: `text` names the tool no more often than its definition in `prompt` does."""
    if not text:  # a template that raises an error is left to raise it again, since its own words say more than ours
        return False
    return text.count(tool_name) <= prompt.count(tool_name)
