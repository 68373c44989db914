"""A model's own completions, scored and made into training data."""
