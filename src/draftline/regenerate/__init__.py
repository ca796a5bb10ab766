"""`draftline regenerate`: the data again, with the target's own answers."""
