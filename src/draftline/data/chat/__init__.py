"""Conversations to tokens and loss masks, through the target's chat template."""
