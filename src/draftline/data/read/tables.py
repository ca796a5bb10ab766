"""Read CSV and TSV as spreadsheets save them: with any usual separator, and perhaps a title above the header."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from draftline.data.read.faults import MAX_CHARACTERS, TOO_LARGE, Unreadable
from draftline.data.read.layouts import Columns
from draftline.data.read.values import plain_name
from draftline.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, in which a comma need not be quoted
_LINES_SEARCHED = 20
_MAX_NAME_CHARACTERS = 100


@dataclass(frozen=True)
class Header:
    """A line that is, or may be, a table's header."""

    line: int
    separator: str
    names: list[str]
    is_spaced: bool  # a space follows each separator
    num_known: int  # names that some layout reads
    is_weak: bool  # its only known name may well be data

    @property
    def width(self) -> int:
        return _count_filled(self.names)


def find_header(path: Path, head: str, columns: Columns, *, is_text: bool) -> Header | None:
    """Of the first lines of `head`, the one with most known column names, one of which must hold the prompt.

    The lines above it are passed over as a title. If they look like rows of the table, the file is refused.
    """
    lines = head.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]
    candidates: list[Header] = []
    for separator in _SEPARATORS:
        candidates += _find_candidates(lines, separator, columns, is_text)
    strong = [candidate for candidate in candidates if not candidate.is_weak]
    if not strong:
        return None
    best = max(strong, key=lambda candidate: (candidate.num_known, len(candidate.names)))

    rivals = [candidate for candidate in candidates if _is_rival(candidate, best, head)]
    if columns.prompt:  # the user has said which name to look for, so its first mention is the header
        return min([best, *rivals], key=lambda candidate: candidate.line)
    if rivals or _follows_rows(best, lines):
        raise InputError(
            f"{path}: the header is in doubt. Line {best.line} ({lines[best.line - 1][:120]!r}) looks like one, but "
            "the lines above it look like part of the table. Name the prompt's column with --prompt-column, or "
            "remove the lines above the header."
        )
    return best


def no_header_error(path: Path, head: str, columns: Columns) -> InputError:
    """The refusal of a table in which `find_header` found none."""
    wanted = "such as `prompt`, `question`, `instruction` or `messages`"
    if columns.prompt:
        wanted = f"`{columns.prompt}`"
    first_line = head.strip().partition("\n")[0]
    return InputError(
        f"{path} has no header with a column {wanted}. It begins {first_line[:120]!r}. "
        "Add a header, or name the columns with --prompt-column and --answer-column."
    )


def _find_candidates(lines: list[str], separator: str, columns: Columns, is_text: bool) -> Iterator[Header]:
    """The lines that, cut at `separator`, name a column that holds the prompt.

    A text file is a table only if its first line leaves no doubt, for a prompt may begin "Human, ...".
    """
    leading = columns.leading()
    known = columns.known()
    rows = [_split_names(line, separator) for line in lines]
    for index, names in enumerate(rows):
        if is_text and index > 0:
            return
        prompt_columns = [column for column, name in enumerate(names) if name in leading]
        if not prompt_columns:
            continue
        num_known = sum(name in known for name in names)
        may_be_label = any(_recurs(names, column, rows) for column in prompt_columns)
        may_be_prose = is_text and separator != "\t"
        yield Header(
            line=index + 1,
            separator=separator if len(names) > 1 else _NO_SEPARATOR,
            names=names,
            is_spaced=f"{separator} " in lines[index],
            num_known=num_known,
            is_weak=num_known == 1 and (may_be_label or may_be_prose),
        )


def _recurs(names: list[str], column: int, rows: list[list[str]]) -> bool:
    """Whether another row has the same word in `column`, as a label such as "question" would in a table's data."""
    other_rows = [row for row in rows if row != names and len(row) > column]
    return any(row[column] == names[column] for row in other_rows)


def _is_rival(candidate: Header, best: Header, head: str) -> bool:
    """Whether `candidate` may be the real header, and `best` one of its rows.

    A title may read "Prompt" too. But it is narrower than the header, and the rows below fit the header.
    """
    if candidate.line >= best.line:
        return False
    if candidate.width >= best.width:
        return True
    lines_below = head.split("\n")[best.line :]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    rows = csv.reader(lines_below, delimiter=best.separator, skipinitialspace=best.is_spaced)
    lengths = [len(row) for row in islice(rows, _LINES_SEARCHED) if row]
    num_fitting = sum(length >= best.width for length in lengths)
    return 2 * num_fitting <= len(lengths)


def _follows_rows(header: Header, lines: list[str]) -> bool:
    """Whether the two lines right above `header` are as wide as it is, as rows under unknown names would be."""
    if header.line < 3 or header.width < 2:
        return False
    lines_above = lines[header.line - 3 : header.line - 1]
    return all(_count_filled(_split_names(line, header.separator)) == header.width for line in lines_above)


def _split_names(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [plain_name(cell) for cell in cells]


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def read_rows(
    path: Path, lines: Iterable[str | None], header: Header
) -> Iterator[tuple[int, dict[str, str] | Unreadable]]:
    """The line and the cells, by name, of each row below `header`. None in `lines` is a line over the size limit."""
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise InputError(f"{path} line {header.line}: two columns are named `{name}`. Rename one.")
    for number, cells in _read_cells(path, lines, header):
        if isinstance(cells, Unreadable):
            yield number, cells
        elif _is_record(cells, header.names):
            yield number, _name_cells(cells, header.names)


def _read_cells(
    path: Path, lines: Iterable[str | None], header: Header
) -> Iterator[tuple[int, list[str] | Unreadable]]:
    """The line and the cells of each row below `header`."""
    row_lines: list[str | None] = []  # the lines of the row being read

    def feed() -> Iterator[str]:
        for line in islice(lines, header.line, None):
            row_lines.append(line)
            yield line or "\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    reader = csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    number = header.line + 1
    while True:
        cells: list[str] | Unreadable
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(row_lines) > 1:
                raise InputError(
                    f"{path} line {number}: a quote opens and is not properly closed ({error}), so there is no "
                    "telling where the next row starts. Close it, and double each quote inside a field."
                ) from error
            cells = _split_unquoted(row_lines[0] or "", header.separator)
        if None in row_lines:
            cells = Unreadable(TOO_LARGE)
        yield number, cells
        number += len(row_lines)
        row_lines.clear()


def _split_unquoted(line: str, separator: str) -> list[str] | Unreadable:
    """The cells of a line with stray quotes. Many programs write TSV with no quoting, and a quote is then just text."""
    if separator in ("\t", _NO_SEPARATOR):
        return line.rstrip("\n").split(separator)
    return Unreadable("broken quoting in a table")


def _is_record(cells: list[str], names: list[str]) -> bool:
    """False for a blank row, a closing code fence, or the header again."""
    if cells == ["```"] or not any(cell.strip() for cell in cells):
        return False
    if len(cells) != len(names):
        return True
    for cell, name in zip(cells, names, strict=True):
        if len(cell) >= _MAX_NAME_CHARACTERS or plain_name(cell) != name:
            return True
    return False


def _name_cells(cells: list[str], names: list[str]) -> dict[str, str] | Unreadable:
    has_extra_cells = any(cell.strip() for cell in cells[len(names) :])
    lacks_cells = any(names[len(cells) :])
    if has_extra_cells or lacks_cells:
        return Unreadable("row does not match the header", f"{len(cells)} fields for {len(names)} columns")
    row = {}
    for name, cell in zip(names, cells, strict=False):
        if "\n" not in cell:  # spaces around a one-line value are padding; in a longer one they may be indentation
            cell = cell.strip(" ")
        if name:
            row[name] = cell
    return row
