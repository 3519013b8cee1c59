"""Recorded experience: Minari datasets and tables of logged steps."""
