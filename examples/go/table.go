package main

import (
	"context"
	"fmt"
	"math/big"

	pb "psrpcexample/psrpcv1"
)

// A request must fit in one message even if one server gets all of it.
const maxCallBytes = 16 << 20

// Table holds rows of dim float32s.
type Table struct {
	outbox *outbox
	id     uint64
	dim    int
	clock  *pb.Clock // Nil for an async table.
}

// Call is a push or a pull in flight.
type Call struct {
	Rows []float32 // A pull's answer, once Wait has returned nil.

	kind      pb.OperationKind
	table     *Table
	clock     *pb.Clock
	keys      []uint64
	sequence  uint64
	remaining *big.Int // The shards that have not answered.
	err       error
	done      chan struct{}
}

// Wait returns the call's outcome. If ctx ends first the call goes on, so wait again rather than push again.
func (c *Call) Wait(ctx context.Context) error {
	select {
	case <-c.done:
		return c.err
	case <-ctx.Done():
		return fmt.Errorf("no answer from a server, or another worker is behind: %w", ctx.Err())
	}
}

// Pull starts to read the keys' rows.
func (t *Table) Pull(keys []uint64) *Call {
	if err := t.checkSize(keys); err != nil {
		return failed(err)
	}
	return t.start(pb.OperationKind_OPERATION_KIND_PULL, append([]uint64(nil), keys...), make([]float32, len(keys)*t.dim))
}

// Push starts to send one row of gradients per key. In a sync table, wait for earlier pulls first.
func (t *Table) Push(keys []uint64, rows []float32) *Call {
	if len(rows) != len(keys)*t.dim {
		return failed(fmt.Errorf("%d keys need %d values, not %d", len(keys), len(keys)*t.dim, len(rows)))
	}
	if err := t.checkSize(keys); err != nil {
		return failed(err)
	}
	if t.clock != nil {
		t.clock = &pb.Clock{Generation: t.clock.Generation, Step: t.clock.Step + 1}
	}
	keys, rows = sumRepeats(keys, rows, t.dim)
	return t.start(pb.OperationKind_OPERATION_KIND_PUSH, keys, rows)
}

func (t *Table) start(kind pb.OperationKind, keys []uint64, rows []float32) *Call {
	call := &Call{Rows: rows, kind: kind, table: t, clock: t.clock, keys: keys, done: make(chan struct{})}
	t.outbox.submit(call)
	return call
}

func (t *Table) checkSize(keys []uint64) error {
	if size := len(keys) * (8 + 4*t.dim); size > maxCallBytes {
		return fmt.Errorf("%d bytes is over the limit of %d; use fewer keys in a call", size, maxCallBytes)
	}
	return nil
}

func failed(err error) *Call {
	call := &Call{err: err, done: make(chan struct{})}
	close(call.done)
	return call
}

// sumRepeats is needed because the stream steps the optimizer once per entry.
func sumRepeats(keys []uint64, rows []float32, dim int) (distinct []uint64, sums []float32) {
	starts := make(map[uint64]int, len(keys))
	for i, key := range keys {
		row := rows[i*dim : (i+1)*dim]
		if start, seen := starts[key]; seen {
			for column, value := range row {
				sums[start+column] += value
			}
		} else {
			starts[key] = len(sums)
			distinct, sums = append(distinct, key), append(sums, row...)
		}
	}
	return distinct, sums
}
