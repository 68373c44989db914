"""Bytes to records: a module for each type of file."""
