"""A drafter to and from the files that engines read.

A format is one module. To be written, it has an `export(drafter, path)`, as `zlab` does. To be read, it translates
its config into z-lab's, as `speculators` does, and `reader` chooses it. `tensors` has the names that they share.
"""
