"""Writes one step of the actor as C99.

Capture records the step and lowers it to a few kinds of instruction (`listing.py`). Each of those becomes a nest of
loops (`loops.py`) in one function (`source.py`). `files.py` compiles and checks that function before it is written.
"""
