"""Swapping words: what is swapped for what, and when."""

from types import SimpleNamespace

import numpy as np
import pytest

from draftline.data import augmentation
from draftline.data.augmentation import WordSwaps
from draftline.data.schedule import BatchSchedule

TEXTS = ["Ġthe", "Ġcat", "Ġdog", "▁owl", "ĠTom", "ĠAsia", "ing", "ness", "7", "<|im_end|>", "Ġspare"]
VOCABULARY = {text: token for token, text in enumerate(TEXTS)}
DOCUMENT = np.array([0, 1, 4, 6, 8, 9, 0, 1, 4, 6, 8, 9, 2, 0])


@pytest.fixture
def swaps(monkeypatch):
    monkeypatch.setattr(augmentation, "_NUM_COMMON_TOKENS", 1)
    return WordSwaps(VOCABULARY, vocab_size=10, corpus=DOCUMENT)


def test_repeated_rare_words_become_others_of_their_kind_throughout(swaps):
    random = np.random.RandomState(0)
    variants = np.stack([swaps.apply(DOCUMENT, random) for _ in range(200)])
    found = [{TEXTS[token] for token in column} for column in variants.T]
    assert found[:6] == [{"Ġthe"}, {"Ġcat", "Ġdog", "▁owl"}, {"ĠTom", "ĠAsia"}, {"ing", "ness"}, {"7"}, {"<|im_end|>"}]
    assert (variants[:, :6] == variants[:, 6:12]).all()
    assert found[12] == {"Ġdog"}  # it comes once, so nothing could be copied


def test_the_first_epoch_is_plain_and_a_batch_follows_from_its_number(swaps):
    documents = SimpleNamespace(
        lengths=np.full(20, len(DOCUMENT)), tokens=lambda _: DOCUMENT, supervised=lambda _: DOCUMENT >= 0
    )

    def tokens_of(numbers):
        schedule = BatchSchedule(documents, np.arange(20), 20 * len(DOCUMENT), 8, seed=0, swaps=swaps)
        return [schedule.batch(number).tokens.tolist() for number in numbers]

    first, second, third = tokens_of([0, 1, 2])
    assert first == DOCUMENT.tolist() * 20
    assert first != second != third
    assert tokens_of([2]) == [third]
