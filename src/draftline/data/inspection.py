"""What `draftline inspect` finds in the data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
    """A stretch of a document whose tokens are all supervised, or all not."""

    text: str
    supervised: bool


@dataclass(frozen=True)
class Inspection:
    """Counts of records, documents and tokens, and some documents as text. The fields are the keys of `--json`."""

    records: int
    kept: int
    dropped: dict[str, int]  # reason to count; with `kept`, they add up to `records`
    dropped_at: dict[str, list[str]]  # reason to the files and lines of its first hundred records
    layouts: dict[str, int]  # kept records, by the columns that they were read from
    unanswered: int  # kept records that are prompts, which `train` has the target answer
    cut: int  # kept records that lost supervised tokens to `max_length`
    lost_reasoning: int  # kept records with reasoning that the chat template leaves out
    max_length: int
    documents: int
    tokens: int
    supervised_tokens: int
    lengths: dict[str, int]  # of documents: min, median, p90, p99 and max
    histogram: list[tuple[int, int]]  # a power of two, and how many documents are over half of it and within it
    samples: list[list[Span]]  # documents from evenly spaced places
    duplicates: int = 0  # kept records with the very tokens of an earlier one
    # For each field that was not used, by its dotted path, how many kept records have it. A hundred at most.
    unused_fields: dict[str, int] = field(default_factory=dict)
