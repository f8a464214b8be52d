"""Has several models write kernels for the same tasks, and scores them under the loose and the strict check."""
