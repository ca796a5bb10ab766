"""One module for each drafter architecture."""
