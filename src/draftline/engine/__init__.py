"""Serving engines: the HTTP client, its requests, and the commands that serve a drafter."""
