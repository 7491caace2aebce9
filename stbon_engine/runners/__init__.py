"""Runners put rows of tokens through a model and keep its cache."""
