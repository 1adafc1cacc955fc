"""The exchange by all-reduce, in which every rank holds the center."""
