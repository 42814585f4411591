"""The benchmarks. Run them with `python -m bench`."""
