"""Find the records that are copies of one another, or that begin as the same conversation.

Everything is worked out from tokens and masks, so it holds for any store, and for records given as token ids.

Each record is a path through a prefix tree. A node is the hash of a document's tokens up to the end of a turn, and is
*answered* if some record has a supervised answer right after it. A record's group is the first answered node on its
path. So a system prompt joins nobody, while the later requests of a log join the first, whether or not they supervise
the history that they repeat.

Few-shot examples and stock greetings may be supervised too. They show as a *fork*: a node that very many different
prompts follow. A record's group is sought only after its last fork.

A resumed run must find the split that it began with, so a change to these groups needs a new run format.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from draftline.data.store import Documents

_SCAN_TOKENS = 1 << 22  # at a time, which bounds the temporary arrays
_MAX_VOTERS = 1000
_MAX_ENDING_TOKENS = 48
_ENDING_SHARE = 0.9  # of prompts; the others may have their own template options
_MAX_CONTEXT_TURNS = 32
_MIN_FORK_BRANCHES = 5
_SURE_FORK_BRANCHES = 64


class _Answers(NamedTuple):
    """Every run of supervised tokens, in the store's order. Each field is [answers]; positions are in the store."""

    records: np.ndarray
    document_starts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class _Paths(NamedTuple):
    """The nodes of all records, record after record. Each field is [nodes]. Every path ends with a prompt."""

    records: np.ndarray
    hashes: np.ndarray
    is_prompt: np.ndarray  # this record has an answer right after the node


def hash_records(documents: Documents, records: np.ndarray) -> np.ndarray:
    """A uint64 hash of all the tokens of each of `records`."""
    bounds = documents.offsets[documents.record_bounds]
    return _hash_spans(documents, bounds[records], bounds[records + 1])


def count_duplicates(documents: Documents) -> int:
    """How many records have the very tokens of an earlier one."""
    hashes = hash_records(documents, np.arange(documents.num_records))
    return len(hashes) - len(_distinct(hashes))


def group_records(documents: Documents) -> np.ndarray:
    """A uint64 key for each record, equal within a group. Keys do not depend on the order of the records."""
    paths = _trace_paths(documents)
    distinct, nodes = np.unique(paths.hashes, return_inverse=True)
    is_answered = np.zeros(len(distinct), bool)
    is_answered[nodes[paths.is_prompt]] = True

    is_last = _is_last(paths.records)
    num_conversations = len(_distinct(nodes[is_last]))
    min_branches = np.clip(num_conversations // 4, _MIN_FORK_BRANCHES, _SURE_FORK_BRANCHES)
    is_fork = (_count_branches(nodes, is_last) >= min_branches) & ~is_answered

    search_from = np.flatnonzero(_is_first(paths.records))
    forks = np.flatnonzero(is_fork[nodes])
    np.maximum.at(search_from, paths.records[forks], forks)
    answered = np.flatnonzero(is_answered[nodes])
    return paths.hashes[answered[np.searchsorted(answered, search_from)]]


def _count_branches(nodes: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """For each distinct node, how many different nodes follow it on some path."""
    num_nodes = int(nodes.max()) + 1
    parents = np.flatnonzero(~is_last)
    edges = _distinct(nodes[parents] * num_nodes + nodes[parents + 1])
    return np.bincount(edges // num_nodes, minlength=num_nodes)


def _trace_paths(documents: Documents) -> _Paths:
    """A record's nodes are the turns within its first prompt, and then the ends of its prompts and answers."""
    answers = _find_answers(documents)
    ending = _find_prompt_ending(documents, answers)
    prompt_ends = _without_generation_prompt(documents, answers, ending)
    context_answers, context_ends = _find_context_turns(documents, answers, prompt_ends, ending)
    every_answer = np.arange(len(prompt_ends))
    inner_answers = np.flatnonzero(~_is_last(answers.records))

    owners = np.concatenate([context_answers, every_answer, inner_answers])
    ends = np.concatenate([context_ends, prompt_ends, answers.ends[inner_answers]])
    is_prompt = np.repeat([False, True, False], [len(context_answers), len(every_answer), len(inner_answers)])
    order = np.argsort(owners, kind="stable")
    owners = owners[order]
    hashes = _hash_spans(documents, answers.document_starts[owners], ends[order])
    return _Paths(answers.records[owners], hashes, is_prompt[order])


def _find_answers(documents: Documents) -> _Answers:
    """The runs of supervised tokens. A prompt that is still to be answered has an empty one at its end."""
    supervised = documents.all_supervised
    offsets = documents.offsets
    changes = 1 + _scan(len(supervised) - 1, lambda part: supervised[1:][part] != supervised[:-1][part])
    cuts = _distinct(np.concatenate([changes, offsets]))
    runs = np.flatnonzero(supervised[cuts[:-1]])
    numbers = np.searchsorted(offsets, cuts[runs], "right") - 1
    unanswered = np.flatnonzero(np.bincount(numbers, minlength=len(documents)) == 0)

    places = np.searchsorted(numbers, unanswered)
    numbers = np.insert(numbers, places, unanswered)
    starts = np.insert(cuts[runs], places, offsets[unanswered + 1])
    ends = np.insert(cuts[runs + 1], places, offsets[unanswered + 1])
    # Token ids that are supervised throughout have no prompt beyond a BOS token, so their whole text stands for one.
    has_no_prompt = starts - offsets[numbers] <= 1
    starts[has_no_prompt] = ends[has_no_prompt]
    return _Answers(documents.records[numbers], offsets[numbers], starts, ends)


def _find_prompt_ending(documents: Documents, answers: _Answers) -> list[int]:
    """What nearly all prompts end with: the token that closes the user's turn, then the generation prompt."""
    tokens = documents.all_tokens
    hashes = _hash_spans(documents, answers.document_starts, answers.starts)
    voters = np.unique(hashes, return_index=True)[1][:_MAX_VOTERS]
    min_votes = _ENDING_SHARE * len(voters)
    ending: list[int] = []
    for distance in range(1, _MAX_ENDING_TOKENS + 1):
        voters = voters[answers.starts[voters] - distance >= answers.document_starts[voters]]
        if len(voters) < min_votes:
            break
        votes = tokens[answers.starts[voters] - distance]
        winner = _most_common(votes)
        voters = voters[votes == winner]
        if len(voters) < min_votes:
            break
        ending.insert(0, winner)
    # The users' own last words may be alike too. Where the template closes all turns alike, answers show with what.
    end_of_turn = _most_common(tokens[answers.ends - 1])
    while end_of_turn in ending[1:]:
        del ending[0]
    return ending


def _without_generation_prompt(documents: Documents, answers: _Answers, ending: list[int]) -> np.ndarray:
    """Where each prompt's last turn ends. What follows may be written otherwise once the answer is history."""
    matching = np.flatnonzero(answers.starts - answers.document_starts >= len(ending))
    for distance, token in enumerate(reversed(ending), 1):
        matching = matching[documents.all_tokens[answers.starts[matching] - distance] == token]
    prompt_ends = answers.starts.copy()
    prompt_ends[matching] -= len(ending[1:])
    return prompt_ends


def _find_context_turns(
    documents: Documents, answers: _Answers, prompt_ends: np.ndarray, ending: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """For each earlier turn within a record's first prompt, the number of that prompt's answer and the turn's end."""
    if not ending:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    tokens = documents.all_tokens
    first_answers = np.flatnonzero(_is_first(answers.records))
    closings = _scan(len(tokens), lambda part: tokens[part] == ending[0])
    owners = first_answers[np.searchsorted(answers.document_starts[first_answers], closings, "right") - 1]
    turn_numbers = np.arange(len(owners)) - np.searchsorted(owners, owners)
    is_context = (closings + 1 < prompt_ends[owners]) & (turn_numbers < _MAX_CONTEXT_TURNS)
    return owners[is_context], closings[is_context] + 1


def _hash_spans(documents: Documents, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A uint64 hash of the store's tokens from each of `starts` to the matching one of `ends`."""
    tokens = documents.all_tokens.data
    spans = zip(starts.data, ends.data, strict=True)
    hashes = (xxhash.xxh3_64_intdigest(tokens[start:end]) for start, end in spans)
    return np.fromiter(hashes, np.uint64, len(starts))


def _scan(length: int, test: Callable[[slice], np.ndarray]) -> np.ndarray:
    """The positions below `length` at which `test`, given a slice of them at a time, is true."""
    found = [np.zeros(0, np.int64)]
    for start in range(0, length, _SCAN_TOKENS):
        found.append(start + np.flatnonzero(test(slice(start, start + _SCAN_TOKENS))))
    return np.concatenate(found)


def _distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique` by sorting, which for millions of distinct integers is many times faster than its hash table."""
    ordered = np.sort(values)
    return ordered[_is_first(ordered)]


def _most_common(values: np.ndarray) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _is_first(values: np.ndarray) -> np.ndarray:
    """Whether each value opens a run of equal ones."""
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return is_first


def _is_last(values: np.ndarray) -> np.ndarray:
    """Whether each value closes a run of equal ones."""
    return _is_first(values[::-1])[::-1]
