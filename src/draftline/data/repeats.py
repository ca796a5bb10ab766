"""Find the answers that a log repeats, because each request of a chat carries the history of those before it.

A record is *continued* if another begins with all of it, and goes on after the answer. Among the records that are
continued or that continue one, each answer is left to a single record, and is context in the others. That is the record
that knows most about it (history often lacks the reasoning), or else the longest. A record with no answer left is
dropped. Records that merely begin alike, as with few-shot examples, and copies of a whole record, stay as they are.

Only hashes are kept: 11 bytes for a record, and 24 for each of its answers.
"""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from draftline.data.chunks import Chunk, read_chunks, share_out
from draftline.data.read.batches import DataReader
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Excused, Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.messages import Message

REPEATED = "its answers are in another record's history"

_CHUNK_RECORDS = 4000
_CHUNKS_WITHOUT_WORKERS = 8
_END_OF_REASONING = ("</think>", "</thought>")
_RECORD = np.dtype(
    [
        ("hash", "u8"),  # of all its messages
        ("length", "u2"),  # in messages
        ("awaits_answer", "?"),  # the target will be asked to answer its last message
    ]
)
_TURN = np.dtype(
    [
        ("record", "u4"),
        ("turn", "u2"),
        ("prompt", "u8"),  # a hash of the messages before it
        ("answer", "u8"),  # and one of those with it
        ("is_wanted", "?"),  # the record would have it supervised, or written anew
        ("detail", "i1"),  # how much the record knows of it beyond its text and calls
    ]
)


class Repeat(NamedTuple):
    """What one record leaves to others."""

    turns: tuple[int, ...] = ()
    is_whole: bool = False


_WHOLE = Repeat(is_whole=True)


def find_repeats(reader: DataReader, columns: Columns, num_cores: int) -> dict[int, Repeat]:
    """What is repeated in each record that has any repeat, by the record's number over all files."""
    records = [np.zeros(0, _RECORD)]
    turns = [np.zeros(0, _TURN)]
    chunks = read_chunks(reader, _CHUNK_RECORDS)
    with closing(share_out(partial(_hash_chunk, columns), chunks, num_cores, _CHUNKS_WITHOUT_WORKERS)) as hashed:
        for chunk_records, chunk_turns in hashed:
            records.append(chunk_records)
            turns.append(chunk_turns)
    return _assign_answers(np.concatenate(records), np.concatenate(turns))


def without_repeat(conversation: Conversation, repeat: Repeat | None) -> Conversation:
    """`conversation` with its repeated answers as context. Raises `Excused` if it has no others."""
    if repeat is None:
        return conversation
    if repeat.is_whole:
        raise Excused(REPEATED)
    messages = list(conversation.messages)
    for turn in repeat.turns:
        messages[turn] = messages[turn] | {"weight": 0}
    return replace(conversation, messages=messages)


def _hash_chunk(columns: Columns, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """A `_RECORD` for each of the chunk's records, and a `_TURN` for each of their assistant's messages."""
    records = []
    turns: list[tuple[Any, ...]] = []
    for number, (_, value) in enumerate(chunk.records, chunk.first_number):
        try:
            content, _ = recognise(value, columns)
        except Unusable:
            content = None
        if isinstance(content, Conversation):
            records.append(_hash_conversation(content, number, turns, ignores_answers=columns.ignores_answers))
        else:
            records.append((0, 0, False))
    return np.array(records, _RECORD), np.array(turns, _TURN)


def _hash_conversation(
    conversation: Conversation, number: int, turns: list[tuple[Any, ...]], *, ignores_answers: bool
) -> tuple[int, int, bool]:
    """The conversation's `_RECORD`. Its `_TURN`s are added to `turns`."""
    messages = conversation.messages
    is_rewritten = ignores_answers or conversation.is_unanswered()
    wanted = set(conversation.answers_to_rewrite() if is_rewritten else conversation.answers())
    history = 0
    if conversation.tools or conversation.options:
        history = _hash(json.dumps([conversation.tools, conversation.options], default=str), 0)
    for turn, message in enumerate(messages):
        prompt = history
        history = _hash(_comparable_text(message), history)
        if message["role"] == "assistant":
            detail = 0
            if not is_rewritten:
                detail = _count_details(message, is_cut=conversation.cut and turn == len(messages) - 1)
            turns.append((number, turn, prompt, history, turn in wanted, detail))
    return history, len(messages), is_rewritten and messages[-1]["role"] != "assistant"


def _hash(text: str, seed: int) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)


def _comparable_text(message: Message) -> str:
    """What stays the same when a client sends a message back: not reasoning, ids of calls, or outer whitespace."""
    text = message["content"]
    if message["role"] == "assistant":
        for tag in _END_OF_REASONING:
            text = text.rpartition(tag)[2]
    text = f"{message['role']} {text.strip()}"
    if "tool_calls" in message:
        text += json.dumps([call["function"] for call in message["tool_calls"]], default=str)
    return text


def _count_details(message: Message, *, is_cut: bool) -> int:
    has_reasoning = "reasoning_content" in message or any(map(message["content"].__contains__, _END_OF_REASONING))
    return has_reasoning + ("token_ids" in message) + (is_cut or "finish_reason" in message)


def _assign_answers(records: np.ndarray, turns: np.ndarray) -> dict[int, Repeat]:
    """Leave each answer of a log to one record, and return what that takes from the others."""
    history = turns[turns["turn"] + 1 < records["length"][turns["record"]]]
    is_continued = _is_among(records["hash"], history["prompt"]) | _is_among(records["hash"], history["answer"])
    if not is_continued.any():
        return {}
    ends = records["hash"][is_continued]
    is_in_log = is_continued.copy()
    is_in_log[history["record"][_is_among(history["prompt"], ends) | _is_among(history["answer"], ends)]] = True

    wanted = turns[turns["is_wanted"] & is_in_log[turns["record"]]]
    is_repeated = _mark_repeated(wanted, records, is_continued)
    # A request that awaits an answer needs none if a later one has that answer in its history.
    is_answered_later = records["awaits_answer"] & _is_among(records["hash"], history["prompt"][history["is_wanted"]])
    has_own_answer = records["awaits_answer"] & ~is_answered_later
    has_own_answer[wanted["record"][~is_repeated]] = True
    has_repeat = is_answered_later.copy()
    has_repeat[wanted["record"][is_repeated]] = True

    repeats = dict.fromkeys(np.flatnonzero(has_repeat & ~has_own_answer).tolist(), _WHOLE)
    masked = wanted[is_repeated & has_own_answer[wanted["record"]]]
    numbers, starts = np.unique(masked["record"], return_index=True)
    for number, masked_turns in zip(numbers.tolist(), np.split(masked["turn"], starts)[1:], strict=True):
        repeats[number] = Repeat(tuple(masked_turns.tolist()))
    return repeats


def _mark_repeated(wanted: np.ndarray, records: np.ndarray, is_continued: np.ndarray) -> np.ndarray:
    """For each of the `wanted` turns, whether it is left to another record. The order of records does not matter."""
    holders = records[wanted["record"]]
    longest_first = -holders["length"].astype(np.int32)
    preference = (
        holders["hash"],
        longest_first,
        is_continued[wanted["record"]],
        -wanted["detail"],
    )  # the last counts most
    order = np.lexsort((*preference, wanted["answer"]))
    answers, firsts = np.unique(wanted["answer"][order], return_index=True)
    owners = holders["hash"][order[firsts]]
    return holders["hash"] != owners[np.searchsorted(answers, wanted["answer"])]


def _is_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin` by a binary search, which for millions of hashes is many times faster."""
    if not len(others):
        return np.zeros(len(values), bool)
    ordered = np.sort(others)
    places = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return ordered[places] == values
