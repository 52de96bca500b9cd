"""The Server service, which holds rows."""
