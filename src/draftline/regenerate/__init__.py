"""`draftline regenerate`: the data again, with the target's own answers."""

from draftline.regenerate.command import Regeneration, regenerate

__all__ = ["Regeneration", "regenerate"]
