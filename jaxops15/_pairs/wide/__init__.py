"""Formulas with long rows or many columns, in three stages: measure, steps, multiply."""
