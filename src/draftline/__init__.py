"""Train DFlash speculative-decoding drafters. docs/commands.md lists the public functions."""
