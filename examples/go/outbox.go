package main

import (
	"context"
	"math/big"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pb "psrpcexample/psrpcv1"
)

const (
	window        = 32 // Calls in flight.
	probeInterval = 20 * time.Millisecond
)

// outbox routes calls, and keeps each until every one of its shards has answered.
type outbox struct {
	ctx     context.Context
	session uint64
	slots   chan struct{}
	resends atomic.Int64

	mu       sync.Mutex // Guards what follows, the links, and calls in flight.
	view     *pb.View
	links    []*link // One for each head.
	calls    []*Call // Oldest first.
	sequence uint64
	ended    error
}

func newOutbox(ctx context.Context, session uint64, view *pb.View) *outbox {
	o := &outbox{ctx: ctx, session: session, slots: make(chan struct{}, window), view: &pb.View{}}
	o.setView(view)
	go func() {
		ticker := time.NewTicker(probeInterval)
		defer ticker.Stop()
		for ctx.Err() == nil {
			<-ticker.C
			o.probeLate()
		}
	}()
	return o
}

func (o *outbox) submit(call *Call) {
	select {
	case o.slots <- struct{}{}:
	case <-time.After(timeout):
		// The call has taken a clock, so no later one may be sent in its place.
		o.end(status.Errorf(codes.DeadlineExceeded, "none of %d calls was answered in %v", window, timeout))
		o.slots <- struct{}{}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sequence++
	call.sequence = o.sequence
	o.calls = append(o.calls, call)
	if o.ended != nil {
		call.err, call.remaining = o.ended, new(big.Int)
	} else {
		call.remaining = new(big.Int).Lsh(big.NewInt(1), uint(o.view.Shards))
		call.remaining.Sub(call.remaining, big.NewInt(1))
		o.route(call)
	}
	o.retire()
}

// setView starts again on a new shard map: all that is unanswered is split anew and sent in order.
func (o *outbox) setView(view *pb.View) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if view.Version <= o.view.Version || o.ended != nil {
		return
	}
	oldEpoch := o.view.Epoch
	o.view = view
	if view.Epoch == oldEpoch {
		return
	}
	o.closeLinks()
	for _, member := range view.Servers {
		headed := new(big.Int)
		for _, chain := range view.Chains {
			if chain.Servers[0] == member.Id {
				headed.Or(headed, fromBitmap(chain.Shards))
			}
		}
		if headed.Sign() != 0 && member.State != pb.MemberState_MEMBER_STATE_GONE {
			o.links = append(o.links, newLink(o, member, headed))
		}
	}
	for _, call := range o.calls {
		o.route(call)
	}
	o.retire()
}

// route sends each head its share of the call's remaining shards.
func (o *outbox) route(call *Call) {
	wanted, routed := call.remaining, new(big.Int)
	call.remaining = new(big.Int)
	ticksClock := call.clock != nil && call.kind == pb.OperationKind_OPERATION_KIND_PUSH
	for _, l := range o.links {
		shards := new(big.Int).And(wanted, l.headed)
		routed.Or(routed, shards)
		if positions := o.keysIn(call, shards); len(positions) > 0 || ticksClock && shards.Sign() != 0 {
			call.remaining.Or(call.remaining, shards)
			l.add(&part{call: call, shards: shards, positions: positions})
		}
	}
	if lost := routed.AndNot(wanted, routed); len(o.keysIn(call, lost)) > 0 {
		call.err = status.Error(codes.DataLoss, "the last copy of a shard has gone; restore a checkpoint")
	}
}

func (o *outbox) keysIn(call *Call, shards *big.Int) (positions []int) {
	for at, key := range call.keys {
		if shards.Bit(int(mix64(key)%uint64(o.view.Shards))) == 1 {
			positions = append(positions, at)
		}
	}
	return positions
}

// retire ends the calls that have no shard left to hear from.
func (o *outbox) retire() {
	var open []*Call
	for _, call := range o.calls {
		if call.remaining.Sign() != 0 {
			open = append(open, call)
		} else {
			close(call.done)
			<-o.slots
		}
	}
	o.calls = open
}

func (o *outbox) probeLate() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, l := range o.links {
		if len(l.parts) > 0 && time.Since(l.askedAt) >= probeInterval {
			l.probe()
		}
	}
}

// end fails every call, now and later.
func (o *outbox) end(err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.ended = err
	o.closeLinks()
	for _, call := range o.calls {
		call.err, call.remaining = err, new(big.Int)
	}
	o.retire()
}

func (o *outbox) closeLinks() {
	for _, l := range o.links {
		l.cancel()
	}
	o.links = nil
}
