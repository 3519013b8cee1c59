"""Runners, learners and evaluators as Ray actors. No other package imports Ray, and this one only once it is set up."""
