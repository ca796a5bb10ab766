"""Files, to records, to conversations."""
