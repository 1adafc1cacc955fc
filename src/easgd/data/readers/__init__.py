"""Reading users' files as they were really saved."""
