"""Records, settings, errors and text handling that every other folder uses. Imports no torch."""
