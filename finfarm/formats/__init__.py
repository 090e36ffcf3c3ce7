"""Fin JSON, driver commands and logs, find-db and perf-db files."""
