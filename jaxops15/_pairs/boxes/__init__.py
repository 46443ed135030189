"""Periodic boxes: their lattices, the cells that are searched, and nearest images."""
