"""What every other package builds on. This file imports nothing, since env workers must start without PyTorch."""
