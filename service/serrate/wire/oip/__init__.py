"""The Open Inference Protocol, version 2, with its binary tensor extension.

`request` makes `Columns` of a request's tensors, with `data` reading each one, and `response` turns scores back into
tensors. `wire/tensors.py` names them, for the extension too.
"""
