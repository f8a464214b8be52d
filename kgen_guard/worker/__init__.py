"""Runs a candidate in a process of its own and reports what it did. Nothing here knows a right answer."""
