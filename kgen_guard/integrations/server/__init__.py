"""The HTTP server of `kgen-guard serve`."""
