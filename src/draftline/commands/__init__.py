"""One module for each command: a config goes in, its stages run in order, and a result comes out."""
