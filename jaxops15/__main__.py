"""`python -m jaxops15` says what is loaded."""

from jaxops15 import info

print(info())
