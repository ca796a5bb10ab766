"""Speculative decoding and its figures."""
