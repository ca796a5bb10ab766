"""Files, to conversations, to documents on disk, to the schedule of batches."""
