"""Durations and tables as plain text."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    """Write a duration in the unit that suits it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def context_label(bound: str) -> str:
    """Name a group of context lengths, given its key in `by_context`."""
    return f"up to {int(bound):,}"


def optional(value: float | None, format_spec: str) -> str:
    """Format a figure, or write a dash where there is none."""
    if value is None:
        return "-"
    return format(value, format_spec)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table, with the first column to the left and the others to the right. Nothing is cut to fit."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = []
    for row in (header, *rows):
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
