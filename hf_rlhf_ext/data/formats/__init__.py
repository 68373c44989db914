"""Records to examples: a module for each family of formats, listed in `catalogue`."""
