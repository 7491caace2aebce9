"""Proposing draft tokens, and what they cost."""
