"""Both passes of a norm in one kernel."""
