"""Collecting, updating and evaluating, and the plan that they share. They run in the trainer or in Ray actors."""
