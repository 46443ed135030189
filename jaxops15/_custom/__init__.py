"""Users' own elementwise kernels."""
