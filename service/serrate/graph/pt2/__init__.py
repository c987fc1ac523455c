"""The `.pt2` file as data: its zip entries, its JSON and its tensors."""
