"""`draftline demo`: the whole job, small enough for a laptop."""
