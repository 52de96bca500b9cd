"""The workloads behind `psrpc bench` and `make bench`. Internal."""
