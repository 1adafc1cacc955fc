"""The messages between a worker and a center server, their security, and the transports that carry them."""
