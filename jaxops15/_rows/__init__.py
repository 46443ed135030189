"""Sorting, selection and scans: work along one axis."""
