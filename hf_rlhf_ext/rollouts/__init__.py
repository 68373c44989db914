"""From prompts to minibatches: sampling, scoring and the order of updates."""
