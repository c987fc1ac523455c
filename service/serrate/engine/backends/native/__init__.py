"""The native back end: serrate's own CPU kernels, with no call to torch. They use one thread, and free the GIL."""
