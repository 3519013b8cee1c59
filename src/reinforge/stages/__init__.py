"""The two halves of training and the plan that they share. They run in the trainer or as Ray actors, unchanged."""
