"""Runnable jobs. Installed, `hf-rlhf-ext NAME` runs the same file as `python recipes/NAME.py`."""
