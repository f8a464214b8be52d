"""What a gate works with: runs a probe on the candidate and compares the result with the oracle."""
