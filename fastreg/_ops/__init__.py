"""The public functions, and the description of each op that they call."""
