"""Real chat templates on a tokenizer of single bytes, and a way to read masks as text."""

import functools
import importlib.util
import json
import re
from itertools import groupby
from pathlib import Path

from draftline.data.chat.tokens import Chat
from draftline.data.read.layouts import Columns, recognise
from draftline.data.store import Documents
from draftline.data.tokenise import Tokeniser
from tests import tiny

STOPS = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|return|>", "<|call|>", "<|user|>", "<|observation|>"]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@functools.cache
def tokenizer_for(name):
    """`name` is one of the templates that trl ships, or None for the tiny models' own."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    tokenizer = tiny.make_tokenizer((folder / f"{name}.jinja").read_text() if name else tiny.TEMPLATE)
    tokenizer.add_tokens(STOPS, special_tokens=True)
    tokenizer.bos_token = "<|spare|>"
    return tokenizer


def chat_for(name=None, stops=STOPS, **options):
    tokenizer = tokenizer_for(name)
    return Chat(tokenizer, tokenizer.convert_tokens_to_ids(stops)).with_options(options)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(city="Oslo"):
    return {
        "id": "call00001",
        "type": "function",
        "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'},
    }


def conversation(*messages, **more):
    return recognise({"messages": list(messages), **more}, Columns())[0]


def runs(tokens, supervised):
    """Where each run of supervised tokens starts and ends."""
    start = 0
    for is_supervised, run in groupby(zip(tokens, supervised, strict=True), key=lambda pair: pair[1]):
        end = start + len(list(run))
        if is_supervised:
            yield start, end
        start = end


def supervised_text(chat, documents):
    """For each document, the text of each run of supervised tokens."""
    return [
        [chat.template.decode(one.tokens[start:end]) for start, end in runs(one.tokens, one.supervised)]
        for one in documents
    ]


def marked(chat, tokens, supervised):
    """A document as text, with what is supervised in double brackets."""
    text = ""
    position = 0
    for start, end in runs(tokens, supervised):
        text += f"{chat.template.decode(tokens[position:start])}[[{chat.template.decode(tokens[start:end])}]]"
        position = end
    return text + chat.template.decode(tokens[position:])


def marked_record(chat, record, **columns):
    documents = Tokeniser(chat, Columns(**columns), 100_000).tokenise(json.dumps(record)).tokenised.documents
    return [marked(chat, one.tokens, one.supervised) for one in documents]


def marked_store(chat, prepared):
    if not prepared.ledger.kept:
        return []
    documents = Documents(prepared.folder)
    return [marked(chat, documents.tokens(n).tolist(), documents.supervised(n).tolist()) for n in range(len(documents))]


def answers_in(texts):
    """The supervised spans of marked documents."""
    return [span for text in texts for span in re.findall(r"\[\[(?!\[)(.*?)\]\]", text, re.DOTALL)]


def chat_with(template, stops=("<|im_end|>",)):
    tokenizer = tiny.make_tokenizer(template)
    return Chat(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)))
