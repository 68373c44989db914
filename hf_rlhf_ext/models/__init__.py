"""Loading models, and running them with no wasted work."""
