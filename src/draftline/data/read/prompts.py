"""Read prompts to evaluate with: few, and every one of them usable."""

from draftline.data.read.batches import DataReader
from draftline.data.read.conversations import Conversation
from draftline.data.read.faults import Unusable
from draftline.data.read.inputs import find_files
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.records import place
from draftline.errors import InputError


def read_prompts(name: str, prompt_column: str | None = None) -> list[Conversation]:
    """The conversations in a file, folder or dataset. A record that cannot be used raises `InputError`."""
    conversations = []
    columns = Columns(prompt_column, ignores_answers=True)
    reader = DataReader(find_files([name]), columns)
    for file, path in enumerate(reader.files):
        for line, value in reader.read(file):
            try:
                conversation, _ = recognise(value, columns)
                if not isinstance(conversation, Conversation):
                    raise Unusable("token ids, where a prompt is needed")
            except Unusable as fault:
                raise InputError(f"{place(path, line)}: {fault}. Correct or remove it.") from fault
            conversations.append(conversation)
    return conversations
