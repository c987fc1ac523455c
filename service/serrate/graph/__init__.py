"""The Program: a model as one graph, with what is known about each of its values."""
