"""gRPC: channels and listeners for every service, and the lane that every server has."""
