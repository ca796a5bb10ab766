"""`python -m draftline`, which is also the form that torchrun starts."""

from draftline.cli import main

raise SystemExit(main())
