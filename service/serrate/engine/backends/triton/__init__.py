"""The Triton back end: lookups on a GPU, straight from a batch's packed rows."""
