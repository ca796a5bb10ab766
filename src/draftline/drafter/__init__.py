"""The drafter: its shape, its function, its blocks and its file layout."""
