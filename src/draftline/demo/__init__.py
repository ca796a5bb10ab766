"""`draftline demo`: the whole job, small enough for a laptop."""

from draftline.demo.command import demo

__all__ = ["demo"]
