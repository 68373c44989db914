"""From prompts to minibatches: collecting a rollout, its advantages, its loss, and the order of updates."""
