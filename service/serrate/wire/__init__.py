"""Bytes to checked `Rows`, and scores to bytes. It works from the `Signature` alone, without torch.

`decode` tries `strict`, which is fast, then `general`, which takes every spelling and explains every mistake.
Both end in `assemble`, which holds every id to its `bounds`. Before that, a model's feature rules act in `convert`,
on values as sent, and in `repair`, on the flat arrays. `padded` makes tensors of a dense feature's lists.
"""
