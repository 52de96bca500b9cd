"""A local cluster under load and seeded faults, with every sum checked."""
