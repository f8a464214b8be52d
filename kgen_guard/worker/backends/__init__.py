"""One launch backend for each kernel language."""
