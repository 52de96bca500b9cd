"""The Scheduler service, which decides who holds what."""
