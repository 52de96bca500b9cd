package main

import (
	"context"
	"fmt"
	"math/big"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	pb "psrpcexample/psrpcv1"
)

// link is the stream to one head in one epoch. Its fields are guarded by the outbox's lock.
type link struct {
	outbox  *outbox
	headed  *big.Int
	cancel  context.CancelFunc
	queue   chan *pb.ExchangeRequest // Nil while there is no stream.
	parts   []*part                  // Unanswered, oldest first.
	index   uint64
	probes  uint64
	askedAt time.Time
}

func newLink(o *outbox, member *pb.Member, headed *big.Int) *link {
	ctx, cancel := context.WithCancel(o.ctx)
	l := &link{outbox: o, headed: headed, cancel: cancel}
	go func() {
		if err := l.run(ctx, member); err != nil {
			o.end(fmt.Errorf("server %s: %w", member.Name, err))
		}
	}()
	return l
}

// run opens one stream after another, until the link is cancelled or the server refuses it.
func (l *link) run(ctx context.Context, member *pb.Member) error {
	conn, err := dial(member.Address)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx = metadata.AppendToOutgoingContext(ctx, "psrpc-incarnation", member.Incarnation)
	for ctx.Err() == nil {
		if err := l.exchange(ctx, pb.NewServerClient(conn)); isFinal(err) && ctx.Err() == nil {
			return err
		}
		time.Sleep(retryPause)
	}
	return nil
}

func (l *link) exchange(ctx context.Context, server pb.ServerClient) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := server.Exchange(ctx, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	queue := make(chan *pb.ExchangeRequest, 2*window)
	go func() {
		for {
			select {
			case request := <-queue:
				stream.Send(request) // Recv reports any error.
			case <-ctx.Done():
				return
			}
		}
	}()
	l.locked(ctx, func() { l.restart(queue) })
	for {
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		l.locked(ctx, func() { l.receive(response) })
	}
}

// locked does nothing once the link is cancelled, since its calls have been routed again.
func (l *link) locked(ctx context.Context, action func()) {
	l.outbox.mu.Lock()
	defer l.outbox.mu.Unlock()
	if ctx.Err() == nil {
		action()
	}
}

// restart sends what is unanswered on a new stream, indexed from 1.
func (l *link) restart(queue chan *pb.ExchangeRequest) {
	parts := l.parts
	l.queue, l.parts, l.index = queue, nil, 0
	for _, p := range parts {
		l.add(p)
	}
}

func (l *link) add(p *part) {
	if len(l.parts) == 0 {
		l.askedAt = time.Now()
	}
	l.index++
	p.index = l.index
	l.parts = append(l.parts, p)
	l.transmit(p)
}

func (l *link) transmit(p *part) {
	o := l.outbox
	operation, payload := p.encode()
	p.probesBefore = l.probes
	l.send(&pb.ExchangeRequest{Payload: payload, Kind: &pb.ExchangeRequest_Batch{Batch: &pb.Batch{
		Index: p.index, Session: o.session, Sequence: p.call.sequence, Settled: o.calls[0].sequence - 1,
		Version: o.view.Version, Shards: toBitmap(p.shards), Operations: []*pb.Operation{operation},
	}}})
}

func (l *link) probe() {
	l.probes++
	l.askedAt = time.Now()
	probe := &pb.Probe{Number: l.probes}
	for _, p := range l.parts {
		probe.Unanswered = append(probe.Unanswered, p.index)
	}
	l.send(&pb.ExchangeRequest{Kind: &pb.ExchangeRequest_Probe{Probe: probe}})
}

// send never blocks. What does not fit is lost like any other message, and a probe finds that out.
func (l *link) send(request *pb.ExchangeRequest) {
	request.Epoch = l.outbox.view.Epoch
	select {
	case l.queue <- request:
	default:
	}
}

func (l *link) receive(response *pb.ExchangeResponse) {
	if response.Epoch != l.outbox.view.Epoch {
		return // Stale: the scheduler is about to send the new view.
	}
	switch kind := response.Kind.(type) {
	case *pb.ExchangeResponse_Ack:
		if at := l.find(kind.Ack.Index); at >= 0 {
			p := l.parts[at]
			l.parts = append(l.parts[:at], l.parts[at+1:]...)
			if err := p.decode(kind.Ack, response.Payload); err != nil {
				p.call.err = err
			}
			p.call.remaining.AndNot(p.call.remaining, p.shards)
			l.outbox.retire()
		}
	case *pb.ExchangeResponse_Report:
		probe := kind.Report.Probe
		for _, index := range kind.Report.Missing {
			// A part sent again since that probe left is still on its way.
			if at := l.find(index); at >= 0 && (probe == 0 || l.parts[at].probesBefore < probe) {
				l.outbox.resends.Add(1)
				l.transmit(l.parts[at])
			}
		}
	}
}

func (l *link) find(index uint64) int {
	for at, p := range l.parts {
		if p.index == index {
			return at
		}
	}
	return -1
}
