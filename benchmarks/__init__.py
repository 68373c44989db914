"""Side-by-side measurements. `make bench` runs them; docs/results/ holds the figures."""
