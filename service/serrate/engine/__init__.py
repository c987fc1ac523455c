"""Runs batches: the stages of a Program, each on a back end, along the route that measured fastest."""
