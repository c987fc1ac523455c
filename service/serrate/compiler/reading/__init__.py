"""Reads a `.pt2` archive into a Program, and runs nothing in the file."""
