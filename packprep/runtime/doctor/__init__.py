"""`packprep doctor`: check on the user's own machines what the tests check on CPUs."""
