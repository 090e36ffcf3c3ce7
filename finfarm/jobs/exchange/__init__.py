"""Importing, exporting and comparing results."""
