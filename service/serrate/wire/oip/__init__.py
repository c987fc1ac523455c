"""The Open Inference Protocol, version 2, with its binary tensor extension.

`tensors` names a model's tensors. `request` turns those of a request into columns for the usual decoder, with `data`
reading each one, and `response` turns scores back into tensors.
"""
