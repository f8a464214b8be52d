"""Takes one candidate through the loose check, the gates and timing."""
