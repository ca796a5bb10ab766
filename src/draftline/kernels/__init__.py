"""Fused operations, each beside its plain PyTorch twin. Nothing here knows a model."""
