"""The float64 oracle, the error budgets derived from it, and the reading of a mismatch."""
