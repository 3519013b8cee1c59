"""Sweeps, which train one experiment many times over seeds, a grid or a search."""
