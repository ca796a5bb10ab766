"""The drafter: its backbone, its blocks and its losses."""
