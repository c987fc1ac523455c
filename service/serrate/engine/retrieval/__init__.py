"""Ranks a whole catalogue for a batch of users."""
