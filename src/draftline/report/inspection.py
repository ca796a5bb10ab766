"""What `draftline inspect` prints."""

import math
import re
from typing import TextIO

from rich.console import Console
from rich.text import Text

from draftline.data.inspection import Inspection, Span
from draftline.data.read.assembly import FAILED_REQUEST
from draftline.data.read.batches import UNMATCHED_RESULT
from draftline.data.repeats import REPEATED
from draftline.data.tokenise import NO_ANCHOR

_EXCUSED_REASONS = (NO_ANCHOR, FAILED_REQUEST, UNMATCHED_RESULT, REPEATED)  # they do not count against a file
_PLACES_SHOWN = 3
_BAR_WIDTH = 40
_CHARACTERS_AT_EACH_END = 400  # of a long span; masks go wrong at the ends
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def describe_inspection(result: Inspection, stream: TextIO) -> str:
    """The report as text. Supervised text is green if `stream` can show colour, and otherwise in double brackets."""
    console = Console(file=stream, highlight=False, markup=False, emoji=False, soft_wrap=True)
    has_colour = console.color_system is not None and not console.no_color
    legend = "green" if has_colour else "in [[ ]]"
    lines = [*_describe_kept(result), *_describe_dropped(result), *_describe_documents(result)]
    with console.capture() as captured:
        console.print(_escape_controls("\n".join(lines)))
        for number, spans in enumerate(result.samples, 1):
            console.print(f"\nSample {number} (supervised tokens are {legend})", style="bold")
            console.print(Text.assemble(*(_style_span(span, has_colour) for span in spans)))
    return captured.get().rstrip("\n")


def _describe_kept(result: Inspection) -> list[str]:
    lines = [f"Records: {result.records:,}", f"Kept: {result.kept:,}"]
    for layout, count in result.layouts.items():
        lines.append(f"  {count:,} read from: {layout}")
    if result.unanswered:
        lines.append(f"  {result.unanswered:,} without an answer, which `train` has the target write")
    if result.cut:
        lines.append(f"  {result.cut:,} cut at {result.max_length:,} tokens")
    if result.lost_reasoning:
        lines.append(f"  {result.lost_reasoning:,} with reasoning that the chat template leaves out")
    if result.duplicates:
        lines.append(f"  {result.duplicates:,} duplicates of an earlier record")
    if result.unused_fields:
        fields = [f"{name} ({count:,})" for name, count in result.unused_fields.items()]
        lines.append(f"Fields not used: {', '.join(fields)}")
    return lines


def _describe_dropped(result: Inspection) -> list[str]:
    lines = [f"Dropped: {result.records - result.kept:,}"]
    for reason, count in result.dropped.items():
        lines.append(f"  {count:,} {reason}")
        lines += [f"    {place}" for place in result.dropped_at[reason][:_PLACES_SHOWN]]
    num_excused = sum(result.dropped.get(reason, 0) for reason in _EXCUSED_REASONS)
    if 2 * (result.kept + num_excused) < result.records:
        lines.append("Most records cannot be used with this target. `train` refuses such a file.")
    elif num_excused and not result.kept:
        lines.append("There is nothing to draft. `train` refuses such data.")
    return lines


def _describe_documents(result: Inspection) -> list[str]:
    supervised_share = result.supervised_tokens / max(result.tokens, 1)
    lines = [
        f"Documents: {result.documents:,}",
        f"Tokens: {result.tokens:,}, of which {result.supervised_tokens:,} ({supervised_share:.0%}) are supervised",
    ]
    if not result.documents:
        return lines
    lines.append("Lengths: " + ", ".join(f"{name} {length:,}" for name, length in result.lengths.items()))
    max_count = max(count for _, count in result.histogram)
    for bound, count in result.histogram:
        bar = "#" * math.ceil(count * _BAR_WIDTH / max_count)
        lines.append(f"  up to {bound:>7,} {count:>10,} {bar}".rstrip())
    return lines


def _style_span(span: Span, has_colour: bool) -> Text:
    text = _shorten(_escape_controls(span.text))
    if not span.supervised:
        return Text(text, style="dim")
    if has_colour:
        return Text(text, style="green")
    return Text(f"[[{text}]]")


def _shorten(text: str) -> str:
    """Leave out the middle of a long text."""
    shown = _CHARACTERS_AT_EACH_END
    if len(text) <= 3 * shown:
        return text
    return f"{text[:shown]} ... ({len(text) - 2 * shown:,} more characters) ... {text[-shown:]}"


def _escape_controls(text: str) -> str:
    """Spell out control characters. Data may hold escape sequences, which a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
