"""serrate against other ways to serve the same model, measured in one run: `python -m benchmarks`."""
