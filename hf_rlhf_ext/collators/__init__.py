"""Rows to batches: thin layers over the one encoder."""
