"""Verify, time and search. Plain functions: no SQL and no engine."""
