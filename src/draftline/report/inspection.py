"""What `draftline inspect` prints."""

import re
from typing import TextIO

from rich.console import Console
from rich.text import Text

from draftline.data.inspection import Inspection, Span

_PLACES_SHOWN = 3
_BAR_WIDTH = 40
_CHARACTERS_AT_EACH_END = 400  # of a long span; masks go wrong at the ends
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def describe_inspection(result: Inspection, stream: TextIO) -> str:
    """In colour if `stream` can show it. Otherwise supervised text stands in double brackets."""
    console = Console(file=stream, highlight=False, markup=False, emoji=False, soft_wrap=True)
    has_colour = console.color_system is not None and not console.no_color
    with console.capture() as captured:
        console.print(_harmless("\n".join([*_counts(result), *_lengths(result)])))
        for number, spans in enumerate(result.samples, 1):
            legend = "green" if has_colour else "in [[ ]]"
            console.print(f"\nSample {number} (supervised tokens are {legend})", style="bold")
            console.print(Text.assemble(*(_show(span, has_colour) for span in spans)))
    return captured.get().rstrip("\n")


def _counts(result: Inspection) -> list[str]:
    lines = [f"Records: {result.records:,}", f"Kept: {result.kept:,}"]
    lines += [f"  {count:,} read from: {layout}" for layout, count in result.layouts.items()]
    notes = (
        (result.unanswered, "without an answer, which `train` has the target write"),
        (result.cut, f"cut at {result.max_length:,} tokens"),
        (result.lost_reasoning, "with reasoning that the chat template leaves out"),
    )
    lines += [f"  {count:,} {note}" for count, note in notes if count]
    lines.append(f"Dropped: {result.records - result.kept:,}")
    for reason, count in result.dropped.items():
        lines += [f"  {count:,} {reason}", *(f"    {place}" for place in result.dropped_at[reason][:_PLACES_SHOWN])]
    if 2 * result.kept < result.records:
        lines.append("Most records cannot be used with this target. `train` refuses such a file.")
    share = result.supervised_tokens / max(result.tokens, 1)
    lines.append(f"Documents: {result.documents:,}")
    return [*lines, f"Tokens: {result.tokens:,}, of which {result.supervised_tokens:,} ({share:.0%}) are supervised"]


def _lengths(result: Inspection) -> list[str]:
    if not result.documents:
        return []
    most = max(count for _, count in result.histogram)
    return [
        "Lengths: " + ", ".join(f"{name} {length:,}" for name, length in result.lengths.items()),
        *(
            f"  up to {bound:>7,} {count:>10,} {'#' * -(-count * _BAR_WIDTH // most)}".rstrip()
            for bound, count in result.histogram
        ),
    ]


def _show(span: Span, has_colour: bool) -> tuple[str, str]:
    text, ends = _harmless(span.text), _CHARACTERS_AT_EACH_END
    if len(text) > 3 * ends:
        text = f"{text[:ends]} ... ({len(text) - 2 * ends:,} more characters) ... {text[-ends:]}"
    if not span.supervised:
        return text, "dim"
    return (text, "green") if has_colour else (f"[[{text}]]", "")


def _harmless(text: str) -> str:
    """Data may hold escape sequences, which a terminal would obey."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
