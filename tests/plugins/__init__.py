"""The pytest plugins that conftest.py loads."""
