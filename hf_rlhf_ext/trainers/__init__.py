"""The trainers and their configs: wiring only."""
