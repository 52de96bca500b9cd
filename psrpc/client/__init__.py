"""The library that pushes and pulls."""
