"""The ThetaEvolve adapter. Modules that import slime or the gym need the checkout on the import path."""
