"""Times jaxops15 beside its peers. Run `python -m benchmarks --help`."""
