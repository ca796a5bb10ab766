"""Read a record that is tokenised already."""

from itertools import compress

from draftline.data.read.conversations import Document
from draftline.data.read.faults import Unreadable
from draftline.data.read.values import Fields, decoded

MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask", "mask", "labels")
_IGNORED_LABEL = -100


def take_document(record: Fields) -> tuple[Document, str]:
    """Remove `input_ids` and a loss mask or unshifted `labels` from `record`. Returns them, and the mask's column.

    Padding, which `attention_mask` marks, is left out.
    """
    key = next((key for key in MASKS if key in record), None)
    if key is None:
        raise Unreadable("`input_ids` without `loss_mask` or `labels`")
    tokens = decoded(record["input_ids"])
    mask = decoded(record[key])
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise Unreadable("`input_ids` are not whole numbers")
    attention_mask = decoded(record.get("attention_mask")) or [1] * len(tokens)
    for marks in (mask, attention_mask):
        if not isinstance(marks, list) or len(marks) != len(tokens):
            raise Unreadable("a mask and `input_ids` differ in length")

    if key == "labels":
        if any(label not in (_IGNORED_LABEL, token) for token, label in zip(tokens, mask, strict=True)):
            raise Unreadable("`labels` are not `input_ids` or -100")
        supervised = [label != _IGNORED_LABEL for label in mask]
    else:
        if any(mark not in (0, 1) for mark in mask):
            raise Unreadable("the mask is not zeros and ones")
        supervised = [mark != 0 for mark in mask]
    for name in ("input_ids", key, "attention_mask"):
        record.pop(name, None)
    return Document(list(compress(tokens, attention_mask)), list(compress(supervised, attention_mask))), key
