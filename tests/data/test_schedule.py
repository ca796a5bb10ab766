import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from draftline.data import store
from draftline.data.read.conversations import Document
from draftline.data.schedule import BatchSchedule
from draftline.data.split import split_by_record

BUDGET = 32
RECORDS = st.lists(st.lists(st.integers(2, BUDGET), min_size=1, max_size=3), min_size=1, max_size=120)


def stored(folder, records, piece_size=7):
    """Each document's tokens are all its own number, and all but the first are supervised."""
    numbers = iter(range(1 << 20))
    documents = [[Document([next(numbers)] * n, [False] + [True] * (n - 1)) for n in lengths] for lengths in records]
    pieces = [store.to_piece(documents[first : first + piece_size]) for first in range(0, len(records), piece_size)]
    digest = store.write_arrays(folder, [store.to_piece([]), *pieces])
    return store.Documents(folder), digest


@given(RECORDS)
def test_the_splits_share_no_record_and_leave_none_out(tmp_path_factory, records):
    documents, _ = stored(tmp_path_factory.mktemp("store"), records)
    training, held_out = split_by_record(documents)
    assert sorted([*training, *held_out]) == list(range(sum(map(len, records))))
    assert not set(documents.records[training]) & set(documents.records[held_out])
    assert len(training) > 0
    assert (len(held_out) > 0) == (len(records) > 1)


@given(RECORDS, st.integers(0, 2**70))
def test_each_document_comes_once_an_epoch_whole_and_from_the_batchs_number_alone(tmp_path_factory, records, seed):
    documents, _ = stored(tmp_path_factory.mktemp("store"), records)
    training, _ = split_by_record(documents)
    plan = BatchSchedule(documents, training, BUDGET, 5, seed)
    for epoch in range(2):
        batches = [plan.batch(number) for number in range(plan.count_batches(epoch), plan.count_batches(epoch + 1))]
        seen = [batch.tokens[start:end].tolist() for batch in batches for start, end in batch.extents()]
        assert sorted(seen) == [documents.tokens(number).tolist() for number in training]
        for batch in batches:
            assert len(batch.anchors) <= 5
            assert batch.supervised[batch.anchors].all()
            assert (batch.tokens[batch.anchors] == batch.tokens[batch.anchors + 1]).all()
    afresh = BatchSchedule(documents, training, BUDGET, 5, seed).batch(plan.count_batches(2) - 1)
    assert np.array_equal(afresh.tokens, batches[-1].tokens)
    assert np.array_equal(afresh.anchors, batches[-1].anchors)


@given(RECORDS, st.integers(1, 50))
def test_a_store_does_not_depend_on_how_the_work_was_cut(tmp_path_factory, records, piece_size):
    documents, digest = stored(tmp_path_factory.mktemp("store"), records, piece_size)
    assert digest == stored(tmp_path_factory.mktemp("store"), records)[1]
    assert documents.records.tolist() == [number for number, lengths in enumerate(records) for _ in lengths]
