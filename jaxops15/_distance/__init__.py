"""Distances between rows, and what is made of them."""

from jaxops15._distance import gradients as gradients  # Gives the kernels their derivatives.
