"""Tuning over the store."""
