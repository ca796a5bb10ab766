"""Fused operations, each beside its PyTorch reference. Nothing here knows a model."""
