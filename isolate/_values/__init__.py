"""How an environment's values become bytes, digests and JSON."""
