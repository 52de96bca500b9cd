"""Seeing inside a running cluster: logs, metrics and the timeline."""
