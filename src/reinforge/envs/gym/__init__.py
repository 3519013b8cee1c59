"""Adapters for Gymnasium's single and vector envs, and for the libraries that follow their API."""
