"""Grouped convolutions with few channels a group, on matrix cores."""
