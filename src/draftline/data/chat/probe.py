"""Render made-up conversations, to learn what a chat template does.

No model is known by name. The probes hold markers that no template writes by itself, and what surrounds a marker in
the rendered text shows what the template does.
"""

from dataclasses import dataclass
from typing import Any

from draftline.data.chat.template import Template
from draftline.data.read.faults import Unusable
from draftline.data.read.messages import Message

QUESTION_MARKER = "Zq7question"
ANSWER_MARKER = "Zq7answer"
REASONING_MARKER = "Zq7thought"
RESULT_MARKER = "Zq7result"
TOOL_MARKERS = ("zq7_first", "zq7_second")
QUESTION: Message = {"role": "user", "content": QUESTION_MARKER}
ANSWER: Message = {"role": "assistant", "content": ANSWER_MARKER}
RESULT: Message = {"role": "tool", "content": RESULT_MARKER, "tool_call_id": "call00000"}


@dataclass(frozen=True)
class Probe:
    """Renders made-up conversations under one template and one set of options."""

    template: Template
    options: dict[str, Any]
    wants_parts: bool = False

    def render(
        self,
        *replies: Message,
        before: tuple[Message, ...] = (),
        has_tools: bool = False,
        add_generation_prompt: bool = False,
    ) -> str:
        """The text of `before`, a question and then `replies`. It is empty if the template refuses them."""
        messages = [*before, QUESTION, *replies]
        if self.wants_parts:
            messages = [as_parts(message) for message in messages]
        tools = None
        if has_tools:
            tools = [_tool_definition(name) for name in TOOL_MARKERS]
        try:
            return self.template.render(messages, tools, self.options, add_generation_prompt=add_generation_prompt)
        except Unusable:
            return ""


def as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def calling_turn(calls: list[Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def tool_calls() -> list[dict[str, Any]]:
    """A call of each of the probe's tools. `RESULT` answers the first."""
    calls = []
    for number, name in enumerate(TOOL_MARKERS):
        function = {"name": name, "arguments": {"x": 1}}
        calls.append({"id": f"call0000{number}", "type": "function", "function": function})
    return calls


def _tool_definition(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
