"""The run folder: who owns it, what run it holds, its checkpoints and its metrics."""
