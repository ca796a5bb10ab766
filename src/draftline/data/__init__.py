"""Files, to conversations, to documents on disk, to the plan of batches."""
