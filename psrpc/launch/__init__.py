"""Starting clusters and jobs."""
