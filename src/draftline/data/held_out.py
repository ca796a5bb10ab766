"""`--validation-data`: one store with the training documents and, after them, those that the user holds out."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from draftline.data import store
from draftline.data.groups import group_records
from draftline.data.prepare import Prepared
from draftline.data.split import Split
from draftline.errors import InputError
from draftline.system.files import new_folder


def join_stores(training: Prepared, held_out: Prepared, parent: Path) -> Path:
    """The store of both, a folder within `parent`. It is made unless a sound one is there."""
    key = json.dumps([training.folder.name, training.digest, held_out.folder.name, held_out.digest])
    folder = parent / hashlib.sha256(key.encode()).hexdigest()[:24]
    with suppress(store.DamagedStore):
        store.verify(folder)
        return folder

    pieces = []
    sources = store.Sources()
    for prepared in (training, held_out):
        documents = store.Documents(prepared.folder)
        pieces.append(store.Piece(documents.all_tokens, documents.all_supervised, documents.lengths, documents.records))
        for name in documents.sources(documents.record_bounds[:-1].tolist()):
            sources.append(name)
    try:
        with new_folder(folder) as draft:
            store.write_index(draft, sources, content=store.write_arrays(draft, pieces))
    except OSError as error:
        raise InputError(f"Cannot write documents to {parent}: {error.strerror}. Make room there.") from error
    return folder


def split_as_given(documents: store.Documents, first_held_out_record: int) -> Split:
    """Hold out the records from this one on. An earlier one that is in a group with any of them is on neither side."""
    groups = group_records(documents)
    is_trained_on = ~np.isin(groups, groups[first_held_out_record:])  # [records]
    training = np.flatnonzero(is_trained_on[documents.records])
    return Split(training, np.flatnonzero(documents.records >= first_held_out_record))
