"""The networks of the shipped experiments."""
