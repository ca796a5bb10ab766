"""The target's own answers, written resumably from any backend."""
