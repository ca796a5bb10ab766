"""Fused operations, each beside its PyTorch reference. Nothing here knows a model.

For each operation a file has the reference, then the Triton kernel (`..._kernel`), then the function that callers use.
That function launches the kernel where `backend.runs_triton` says so, and otherwise runs the reference.
"""
