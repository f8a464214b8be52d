"""Times the gold recurrences beside their public peers, on the current GPU."""
