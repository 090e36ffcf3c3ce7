"""What the trials of batch norm and group norm share."""
