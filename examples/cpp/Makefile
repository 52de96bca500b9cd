# Needs protoc, grpc_cpp_plugin, and gRPC where pkg-config finds it. Writes build/train.
PROTOS := $(wildcard ../../protos/psrpc/v1/*.proto)
MESSAGES := $(PROTOS:../../protos/%.proto=build/%.pb.o)
SERVICES := build/psrpc/v1/scheduler.grpc.pb.o build/psrpc/v1/server.grpc.pb.o
CXXFLAGS += -std=c++17 -Wall -Wextra -Ibuild $(shell pkg-config --cflags grpc++ protobuf)
LDLIBS += $(shell pkg-config --libs grpc++ protobuf)

build/train: build/train.o build/client.o $(MESSAGES) $(SERVICES)
	$(CXX) $(LDFLAGS) -o $@ $^ $(LDLIBS)

build/train.o build/client.o: build/%.o: %.cc client.h build/generated
	$(CXX) $(CXXFLAGS) -c -o $@ $<

$(MESSAGES) $(SERVICES): %.o: build/generated
	$(CXX) $(CXXFLAGS) -w -c -o $@ $*.cc

build/generated: $(PROTOS)
	mkdir -p build
	protoc -I../../protos --cpp_out=build --grpc_out=build \
		--plugin=protoc-gen-grpc="$$(command -v grpc_cpp_plugin)" $(PROTOS)
	touch $@
