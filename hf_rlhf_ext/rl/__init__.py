"""The RL loop. Start at `trainer.py`."""
