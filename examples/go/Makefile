# Needs protoc, protoc-gen-go and protoc-gen-go-grpc. Writes build/train.
PROTOS := $(wildcard ../../protos/psrpc/v1/*.proto)
OPTIONS := module=psrpcexample $(PROTOS:../../protos/%=M%=psrpcexample/psrpcv1)
SYSTEM_GOPATH := /usr/share/gocode

build/train: $(wildcard *.go) $(PROTOS)
	@protoc -I../../protos --experimental_allow_proto3_optional $(PROTOS) \
		--go_out=. $(OPTIONS:%=--go_opt=%) --go-grpc_out=. $(OPTIONS:%=--go-grpc_opt=%)
ifneq ($(wildcard $(SYSTEM_GOPATH)/src/google.golang.org/grpc),)
	mkdir -p build/src/psrpcexample && cp -r psrpcv1 build/src/psrpcexample/
	GO111MODULE=off GOPATH=$(CURDIR)/build:$(SYSTEM_GOPATH) go build -o $@ .
else
	go mod tidy && go build -o $@ .
endif
