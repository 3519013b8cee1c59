"""The stages of training collect, update and evaluate. Each runs in the trainer's process or in Ray actors."""
