"""What any `Trainer` needs to be safe: whole checkpoints, signals, processes and devices."""
