"""Rows to tokens: chat templates, encoding, cutting and padding."""
