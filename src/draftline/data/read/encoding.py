"""Choose the encoding in which a text file is decoded."""

import functools
import json
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from draftline.system.progress import log

_SAMPLE_BYTES = 1 << 18
# Windows-1252 spells a valid UTF-8 character only by accident, as in `ß“`. More of them than this share mean UTF-8.
_MAX_ACCIDENTAL_UTF8 = 0.2
# On charset-normalizer's scale, Finnish reaches 0.5. Russian, Greek or Chinese decoded as Windows-1252 is above 1.
_MAX_MESS = 0.75


def find_encoding(path: Path, file: BinaryIO, *, is_json: bool) -> str:
    """The encoding of `file`, which is left at its start: UTF-8, UTF-16, UTF-32 or Windows-1252.

    JSON is always Unicode (RFC 8259). Where UTF-8 is the answer, a record with other bytes is dropped later on.
    """
    start = file.read(1024)
    file.seek(0)
    # This tells the Unicode encodings apart by the byte-order mark, or by the zero bytes of the first character.
    encoding = json.detect_encoding(start)
    if encoding.endswith(("-le", "-be")) and start.count(0) <= len(start) // 8:  # a stray zero byte
        encoding = "utf-8"
    if encoding != "utf-8" or is_json:
        return encoding

    sample = _read_sample(file)
    file.seek(0)
    # One damaged byte makes charset-normalizer rule out UTF-8, and every accent in the file would be garbled.
    if _utf8_share(sample) > _MAX_ACCIDENTAL_UTF8:
        return encoding
    # With a free choice, it takes short Western files for other code pages or for UTF-16.
    if not charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=_MAX_MESS):
        return encoding
    _warn_once(path)
    return "cp1252"


def _read_sample(file: BinaryIO) -> bytes:
    """The first line, and then lines that are not ASCII, however late they come. Only those tell the encoding."""
    sample = bytearray(file.readline(_SAMPLE_BYTES))
    while len(sample) < _SAMPLE_BYTES and (block := file.read(_SAMPLE_BYTES)):
        block += file.readline(_SAMPLE_BYTES)
        if block.isascii():
            continue
        for line in block.splitlines(keepends=True):
            if not line.isascii():
                sample += line
    return bytes(sample)


def _utf8_share(sample: bytes) -> float:
    """The share of the non-ASCII characters in `sample` that are valid UTF-8."""
    num_ascii = len(sample.decode("ascii", "ignore"))
    num_valid = len(sample.decode("utf-8", "ignore")) - num_ascii
    num_all = len(sample.decode("utf-8", "replace")) - num_ascii
    if num_all == 0:
        return 1.0
    return num_valid / num_all


@functools.cache  # a job reads each file several times
def _warn_once(path: Path) -> None:
    log.warning(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.")
