"""The exchange with a center server."""
