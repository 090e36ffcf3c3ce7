"""Fin's steps."""
