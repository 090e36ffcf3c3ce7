"""Group normalisation, which covers instance norm."""
