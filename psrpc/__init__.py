"""psrpc: a parameter server for very large sparse tables."""
