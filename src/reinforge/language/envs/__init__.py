"""Envs whose actions are text."""
