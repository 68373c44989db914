"""Speed-ups. Each gives what the plain forward pass gives, checks that it does, and is switched off if not."""
