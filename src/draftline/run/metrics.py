"""metrics.jsonl: one row for each step."""

import json
from typing import Any

from draftline.run import outputs
from draftline.run.paths import RunPaths
from draftline.system.files import write_text

Row = dict[str, Any]

_ROW_OPENING = '{"step": '


def read_rows(paths: RunPaths) -> list[Row]:
    """The rows, without any that a kill cut short."""
    rows = map(_parse, _read_lines(paths))
    return [row for row in rows if row is not None]


def add_row(paths: RunPaths, row: Row) -> None:
    with paths.metrics.open("a") as file:
        file.write(json.dumps(row, allow_nan=False) + "\n")


def rewind(paths: RunPaths, step: int) -> None:
    """Drop the rows after `step`, which a resumed run writes again."""
    rows = [row for row in read_rows(paths) if _is_our_row(row) and row["step"] <= step]
    if paths.metrics.is_symlink() or not all(map(_is_our_line, _read_lines(paths))):
        outputs.set_aside(paths, paths.metrics)
    _write_rows(paths, rows)


def extend_last_row(paths: RunPaths, columns: Row) -> Row:
    """Add columns to the last row, and return it."""
    rows = read_rows(paths)
    rows[-1] |= columns
    _write_rows(paths, rows)
    return rows[-1]


def _read_lines(paths: RunPaths) -> list[str]:
    if not paths.metrics.is_file():
        return []
    return paths.metrics.read_text(errors="replace").splitlines()


def _write_rows(paths: RunPaths, rows: list[Row]) -> None:
    write_text(paths.metrics, "".join(f"{json.dumps(row)}\n" for row in rows))


def _parse(line: str) -> Row | None:
    try:
        row = json.loads(line)
        if row["step"] > 0:
            return row
    except (ValueError, KeyError, TypeError):
        pass
    return None


def _is_our_row(row: Row | None) -> bool:
    """Other trainers' rows have a step too."""
    return row is not None and "skipped_steps" in row


def _is_our_line(line: str) -> bool:
    """A row, or the start of one. A power cut can pad that with zero bytes."""
    line = line.rstrip("\0")
    is_cut_short = not line.endswith("}") and _ROW_OPENING.startswith(line[: len(_ROW_OPENING)])
    return is_cut_short or _is_our_row(_parse(line))
