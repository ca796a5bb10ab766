"""Load a frozen model, turn a batch into features, answer prompts."""
