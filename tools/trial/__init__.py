"""All that a GPU can tell about the CUDA kernels in nine minutes.

docs/maintainers/trial.md describes it.
"""
