"""Answering from the store, or by prediction."""
