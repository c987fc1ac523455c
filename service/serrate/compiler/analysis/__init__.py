"""The axis analysis: how each value in a graph depends on the rows of a batch."""
