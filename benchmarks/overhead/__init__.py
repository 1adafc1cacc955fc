"""What an exchange costs in memory, training-thread time and step rate."""
