"""The Open Inference Protocol, version 2, with its binary tensor extension.

`tensors` names a model's tensors. `request` makes `Columns` of a request's, with `data` reading each one, and
`response` turns scores back into tensors.
"""
