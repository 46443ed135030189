"""Operators that work along an axis: sorting, selection, scans and moments."""

from jaxops15._rows.scans import cumsum, mean_var
from jaxops15._rows.selection import argmax, argmin, top_k
from jaxops15._rows.sorting import argsort, sort, sort_key_val

__all__ = ["argmax", "argmin", "argsort", "cumsum", "mean_var", "sort", "sort_key_val", "top_k"]
