"""The CPU as a slow GPU: a fiber for each thread, with any target's wave size and matrix layout."""
