"""Bytes to checked `Rows`, and scores to bytes. It works from the `Signature` alone, without torch.

    JSON, msgpack, tensors, Arrow, NumPy -> Columns -> bind -> Rows

`Columns` is what was sent, and `bind` is the only step that knows the model's rules. The extension takes the same two
steps for every valid request (`native`). The Python here is its specification, and explains every mistake.
"""
