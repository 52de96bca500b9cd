package main

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/big"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pb "psrpcexample/psrpcv1"
)

func mix64(x uint64) uint64 {
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}

// Bitmaps on the wire are little-endian, and big.Int's bytes are not.
func fromBitmap(bitmap []byte) *big.Int { return new(big.Int).SetBytes(reversed(bitmap)) }
func toBitmap(shards *big.Int) []byte   { return reversed(shards.Bytes()) }

func reversed(in []byte) []byte {
	out := make([]byte, len(in))
	for i, b := range in {
		out[len(in)-1-i] = b
	}
	return out
}

// part is what one server gets of a call.
type part struct {
	call         *Call
	shards       *big.Int
	positions    []int // Of its keys in the call's.
	index        uint64
	probesBefore uint64 // Probes that had left when it was last sent.
}

func (p *part) encode() (*pb.Operation, []byte) {
	call, dim := p.call, p.call.table.dim
	var payload []byte
	for _, at := range p.positions {
		payload = binary.LittleEndian.AppendUint64(payload, call.keys[at])
	}
	if call.kind == pb.OperationKind_OPERATION_KIND_PUSH {
		for _, at := range p.positions {
			for _, value := range call.Rows[at*dim : (at+1)*dim] {
				payload = binary.LittleEndian.AppendUint32(payload, math.Float32bits(value))
			}
		}
	}
	operation := &pb.Operation{
		Kind: call.kind, Table: call.table.id, Clock: call.clock,
		Count: uint32(len(p.positions)), ValueBytes: uint32(len(payload) - 8*len(p.positions)),
	}
	return operation, append(payload, make([]byte, -len(payload)&7)...)
}

// decode copies an ack's rows into the call, or returns its refusal.
func (p *part) decode(ack *pb.Ack, payload []byte) error {
	for _, result := range ack.Results {
		if failure := result.Failure; failure != nil {
			return status.Error(codes.Code(failure.Code), failure.Message)
		}
	}
	if p.call.kind != pb.OperationKind_OPERATION_KIND_PULL {
		return nil
	}
	dim := p.call.table.dim
	if len(payload) < 4*dim*len(p.positions) {
		return fmt.Errorf("%d bytes cannot hold %d rows", len(payload), len(p.positions))
	}
	for _, at := range p.positions {
		for column := 0; column < dim; column++ {
			p.call.Rows[at*dim+column] = math.Float32frombits(binary.LittleEndian.Uint32(payload))
			payload = payload[4:]
		}
	}
	return nil
}
