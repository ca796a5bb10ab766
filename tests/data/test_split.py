import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.data import store
from draftline.data.groups import count_duplicates, group_records
from draftline.data.read.conversations import Document
from draftline.data.read.layouts import Columns
from draftline.data.split import split_by_content
from draftline.data.tokenise import Tokeniser
from tests.data.chats import assistant, chat_for, user

SYSTEM = {"role": "system", "content": "Be brief."}
# One that never rewrites history, one whose generation prompt is not in its history, one that leaves turns open.
TEMPLATES = [None, "qwen3_6", "glm4_7"]


def stored(folder, records):
    folder.mkdir(exist_ok=True)
    store.write_arrays(folder, [store.to_piece(records)])
    return store.Documents(folder)


def tokenised(conversations, template=None):
    tokeniser = Tokeniser(chat_for(template), Columns(), 10_000)
    return [tokeniser.tokenise(json.dumps({"messages": messages}))[0].documents for messages in conversations]


def exchange(prompt, answer=(7, 8)):
    """A record of token ids."""
    return [Document([1, prompt, 2, 3, *answer, 2], [False] * 4 + [True] * (len(answer) + 1))]


def contents(documents, numbers):
    return sorted(tuple(documents.tokens(number).tolist()) for number in numbers)


def assert_groups(folder, records, labels):
    """Records are in one group exactly if they have one label."""
    keys = group_records(stored(folder, records)).tolist()
    assert len(set(zip(keys, labels, strict=True))) == len(set(keys)) == len(set(labels))


def test_copies_are_counted_and_validated_once_and_never_trained_on(tmp_path):
    documents = stored(tmp_path, [exchange(10 + number % 200) for number in range(2000)])
    training, held_out = (contents(documents, numbers) for numbers in split_by_content(documents))
    assert count_duplicates(documents) == 1800
    assert len(held_out) == len(set(held_out)) == 4
    assert len(training) == 1960
    assert not set(training) & set(held_out)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("history", [{}, {"weight": 0}], ids=["supervised", "masked"])
def test_the_requests_of_one_chat_are_one_group(tmp_path, template, history):
    conversations, labels = [], []
    for chat in range(12):
        messages = [SYSTEM]
        for turn in range(3):
            messages = [*messages, user(f"Turn {turn} of chat {chat}")]
            conversations += [[*messages, assistant(answer)] for answer in (f"A{turn}", "Another")]
            labels += [chat, chat]
            messages.append(assistant(f"A{turn}", **history))
    assert_groups(tmp_path, tokenised(conversations, template), labels)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("history", [{}, {"weight": 0}], ids=["supervised", "masked"])
def test_few_shot_examples_join_nobody(tmp_path, template, history):
    shots = [SYSTEM, user("1+1"), assistant("2", **history), user("2+2"), assistant("4", **history)]
    labels = [*range(12), 0, 1]
    conversations = [[*shots, user(f"{label}+9"), assistant(f"A{place}")] for place, label in enumerate(labels)]
    assert_groups(tmp_path, tokenised(conversations, template), labels)


def test_many_answers_to_one_prompt_stay_together_and_prompts_that_only_begin_alike_do_not(tmp_path):
    labels = [1] * 30 + [2, 3, 4]
    conversations = [
        [user("Q" * label), assistant(f"A{place}"), user("Q"), assistant("B")] for place, label in enumerate(labels)
    ]
    assert_groups(tmp_path, tokenised(conversations), labels)


def test_many_answers_to_a_later_prompt_do_not_part_a_chat_from_its_first_request(tmp_path):
    first = [user("Q1"), assistant("A1")]
    later = [[*first, user("Q2"), assistant(f"A{place}"), user("Q3"), assistant("B")] for place in range(30)]
    assert_groups(tmp_path, tokenised([first, *later, [user("R"), assistant("A")]]), [0] * 31 + [1])


@pytest.mark.parametrize("is_supervised", [True, False], ids=["no prompt", "no answer"])
def test_records_without_a_prompt_or_an_answer_are_told_apart_by_their_text(tmp_path, is_supervised):
    labels = [10, 11, 12, 10]
    assert_groups(tmp_path, [[Document([1, 5, label, 2], [is_supervised] * 4)] for label in labels], labels)


@pytest.mark.parametrize("huge", range(10, 16))
def test_a_huge_group_is_trained_on(tmp_path, huge):
    records = [exchange(prompt) for prompt in range(10, 16)] + [exchange(huge, (7, n)) for n in range(10, 100)]
    training, held_out = split_by_content(stored(tmp_path, records))
    assert (len(training), len(held_out)) == (95, 1)


@pytest.mark.parametrize(("num_groups", "num_held_out"), [(1, 0), (2, 1), (149, 2), (7000, 140), (13_000, 256)])
def test_one_group_in_fifty_is_held_out_within_limits(tmp_path, num_groups, num_held_out):
    records = [exchange(10 + number) for number in range(num_groups)] * 2
    training, held_out = split_by_content(stored(tmp_path, records))
    assert (len(training), len(held_out)) == (2 * (num_groups - num_held_out), num_held_out)


def test_a_log_is_validated_by_its_last_request_alone(tmp_path):
    def request(chat, turns):
        return [Document([1, chat, 2, 3, 7, 2] * turns, ([False] * 4 + [True] * 2) * turns)]

    documents = stored(tmp_path, [request(chat, turns) for chat in (10, 11, 12) for turns in range(1, 7)])
    assert documents.lengths[split_by_content(documents).held_out].tolist() == [36]


@pytest.mark.parametrize("with_anchor", [10, 11])
def test_the_only_record_with_an_anchor_is_trained_on(tmp_path, with_anchor):
    documents = stored(tmp_path, [exchange(with_anchor), exchange(21 - with_anchor, answer=())])
    assert 0 in split_by_content(documents).training


def test_the_split_is_frozen_because_resumed_runs_work_it_out_again(tmp_path):
    documents = stored(tmp_path, [exchange(10 + number) for number in range(200)])
    assert split_by_content(documents).held_out.tolist() == [23, 101, 126, 129]


TOKENS = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=7)


@settings(max_examples=60)
@given(st.lists(st.lists(TOKENS, min_size=1, max_size=2), min_size=1, max_size=40), st.integers())
def test_any_records_are_split_whole_and_alike_in_any_order(tmp_path_factory, drawn, seed):
    records = [[Document(*map(list, zip(*pairs, strict=True))) for pairs in record] for record in drawn]
    sides = []
    for order in (records, random.Random(seed).sample(records, len(records))):
        documents = stored(tmp_path_factory.mktemp("store"), order)
        training, held_out = split_by_content(documents)
        keys = group_records(documents)[documents.records]
        assert len(training) > 0
        assert np.isin(keys, keys[training]).sum() == len(training)
        assert not np.isin(keys[held_out], keys[training]).any()
        sides.append(contents(documents, training))
    assert sides[0] == sides[1]
