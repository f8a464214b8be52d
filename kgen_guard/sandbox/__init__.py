"""The trusted side of isolation: starts workers, limits them, and validates what they send back."""
