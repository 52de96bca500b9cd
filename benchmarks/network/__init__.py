"""Two network namespaces, joined by a link that delays packets."""
