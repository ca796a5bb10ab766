"""Features that vLLM computes and exports, for targets that we cannot run ourselves."""
