"""Runners, learners and evaluators as Ray actors. Ray is imported nowhere else, and here only once it is set up."""
