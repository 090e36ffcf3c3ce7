"""A package for each operation, beside what they share: flags, the epilogue and trials."""
