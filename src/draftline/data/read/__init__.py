"""Read the user's data: files, to records, to conversations.

    inputs.py     `--data` to a list of files
    records.py    a file to its records, through encoding.py, json_text.py, json_arrays.py, tables.py and arrow.py
    layouts.py    a record to a conversation; a new data layout goes into `LAYOUTS` there
    messages.py   one message, in any vendor's spelling, to the spelling that chat templates read
    ledger.py     counts of the records that were kept and dropped

Tokenising workers import this package, so nothing in it may import PyTorch.
"""
