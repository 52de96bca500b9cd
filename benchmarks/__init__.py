"""Comparisons of psrpc with its peers and its targets. See docs/performance.md."""
