"""Bytes to checked `Rows`, and scores to bytes. It works from the `Signature` alone, without torch.

`decode` tries `native`, which is fast, then `general`, which takes every spelling and explains every mistake. A large
body reaches that one only once `survey` has counted it.
Both end in `assemble`, which holds every id to its `bounds`. Before that, a model's feature rules act in `convert`,
on values as sent, and in `repair`, on the flat arrays. `padded` makes tensors of a dense feature's lists.
"""
