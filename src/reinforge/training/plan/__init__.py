"""Turns an experiment, which is what the user asked for, into a plan, in which every default is filled in."""
