"""Features from our own fused layers, for the families that have them."""
