"""Loading models, and running them as a policy, a critic or a reference."""
