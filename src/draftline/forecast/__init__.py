"""The time and memory that a run will take, and where to place its ranks."""
