"""The frozen target model: its checkpoint, its features for a batch, and the preflight."""
