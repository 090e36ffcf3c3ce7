"""Launching a plan on the caller's arrays. Needs no database and no compiler."""
