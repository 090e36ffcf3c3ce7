"""Test data, float64 references and comparisons, all on the device. Runs in the child process."""
