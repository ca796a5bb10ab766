"""The target as a transformers model: loading it, reading its hidden states, and decoding with it."""
