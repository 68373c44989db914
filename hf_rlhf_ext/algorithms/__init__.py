"""Pure tensor maths: no model, no config, no trainer."""
