module psrpcexample

go 1.19
