"""A drafter to and from the files that engines read.

Each format has one module, which `writers` lists and `reader` chooses: `zlab`, `speculators` and `gguf_drafter`.
`tensors` has the names that they all start from, and `engines` says which engine computes what differently.
"""
