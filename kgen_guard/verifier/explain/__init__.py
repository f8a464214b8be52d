"""Finds the smallest failing probe and the likely cause of a finding."""
