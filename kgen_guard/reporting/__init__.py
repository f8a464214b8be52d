"""Reports on a run: `readers` turn its folder into a `Study`, and `writers` turn that into HTML and other formats."""
