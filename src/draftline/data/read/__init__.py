"""Read the user's data: files, to records, to conversations.

    inputs.py     `--data` to a list of files
    records.py    a file to its records, through encoding.py, json_text.py, json_arrays.py, tables.py and arrow.py
    batches.py    all the files' records, with a batch job's results joined to its requests
    envelopes.py  a log's record to plain fields; a new log format goes into the tables there
    layouts.py    those fields to a conversation, with assembly.py and token_ids.py; a new layout goes into `LAYOUTS`
    messages.py   one message, in any vendor's spelling, to that of chat templates, with parts.py and tools.py
    ledger.py     counts of the records that were kept and dropped

Tokenising workers import this package, so nothing in it may import PyTorch.
"""
