"""Files to rows, and rows to token ids. Nothing is imported here, so that reading a file does not load torch."""
