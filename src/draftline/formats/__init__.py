"""A drafter to and from the files that engines read."""
