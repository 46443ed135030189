"""What is kept of the pairs' values: each reducer's state, its merge and its derivative."""
