"""Plays several players on the same episodes, and says which is better and how surely."""
