"""CSV and TSV as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from draftline.data.read.faults import MAX_CHARACTERS, TOO_LARGE, Unreadable
from draftline.data.read.layouts import Columns
from draftline.data.read.messages import plain_name
from draftline.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, in which a comma need not be quoted
_LINES_SEARCHED = 20


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]
    is_spaced: bool  # a space follows each separator


def find_header(head: str, columns: Columns, *, is_text: bool) -> Header | None:
    """Of the first lines, the one with most known column names, one of which must hold the prompt.

    A text file is a table only if its first line leaves no doubt, for a prompt may begin "Human, ...".
    """
    lines = head.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]
    best, best_rank = None, (0, 0)
    for separator in _SEPARATORS:
        rows = [_names(line, separator) for line in lines]
        for index, names in enumerate(rows[:1] if is_text else rows):
            leading = [place for place, name in enumerate(names) if name in columns.leading()]
            # In a table without a header, a label such as "question" would come again further down.
            recurs = any(row != names and row[at : at + 1] == [names[at]] for at in leading for row in rows)
            rank = sum(name in columns.known() for name in names), len(names)
            is_doubtful = rank[0] == 1 and (recurs or (is_text and separator != "\t"))
            if leading and rank > best_rank and not is_doubtful:
                is_spaced = f"{separator} " in lines[index]
                best = Header(index + 1, separator if len(names) > 1 else _NO_SEPARATOR, names, is_spaced)
                best_rank = rank
    return best


def no_header(path: Path, head: str, columns: Columns) -> InputError:
    wanted = f"`{columns.prompt}`" if columns.prompt else "such as `prompt`, `question`, `instruction` or `messages`"
    return InputError(
        f"{path} has no header with a column {wanted}. It begins {head.strip().splitlines()[0][:120]!r}. "
        "Add a header, or name the columns with --prompt-column and --answer-column."
    )


def read_rows(
    path: Path, lines: Iterable[str | None], header: Header
) -> Iterator[tuple[int, dict[str, str] | Unreadable]]:
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise InputError(f"{path} line {header.line}: two columns are named `{twice[0]}`. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    taken: list[str | None] = []  # the lines of the row being read

    def feed() -> Iterator[str]:
        for line in islice(lines, header.line, None):
            taken.append(line)
            yield line or "\n"

    reader = csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    number = header.line + 1
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if len(taken) > 1:
                raise InputError(
                    f"{path} line {number}: a quote opens and is not properly closed ({error}), so there is no "
                    "telling where the next row starts. Close it, and double each quote inside a field."
                ) from error
            # Many programs write TSV with no quoting at all, and a quote is then just a character.
            is_bare = header.separator in ("\t", _NO_SEPARATOR)
            cells = (taken[0] or "").rstrip("\n").split(header.separator) if is_bare else []
            if not is_bare:
                yield number, Unreadable("broken quoting in a table")
        if cells is None:
            return
        if None in taken:
            yield number, Unreadable(TOO_LARGE)
        elif (row := _row(cells, header.names)) is not None:
            yield number, row
        number += len(taken)
        taken.clear()


def _row(cells: list[str], names: list[str]) -> dict[str, str] | Unreadable | None:
    """None for a row that is no record: a blank one, a closing code fence, or the header again."""
    is_header = len(cells) == len(names) and all(
        len(cell) < 100 and plain_name(cell) == name for cell, name in zip(cells, names, strict=True)
    )
    if is_header or cells == ["```"] or not any(cell.strip() for cell in cells):
        return None
    if any(cell.strip() for cell in cells[len(names) :]) or any(names[len(cells) :]):
        return Unreadable("row does not match the header", f"{len(cells)} fields for {len(names)} columns")
    # Spaces around a one-line value are padding. In a longer one they may be indentation.
    return {name: cell if "\n" in cell else cell.strip(" ") for name, cell in zip(names, cells, strict=False) if name}


def _names(line: str, separator: str) -> list[str]:
    try:
        return [plain_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []
