"""The checks that are too slow for CI. tools/check runs them."""
