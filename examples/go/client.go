package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	pb "psrpcexample/psrpcv1"
)

const retryPause = 100 * time.Millisecond

// Client is one session. Use it from one goroutine.
type Client struct {
	ctx       context.Context
	cancel    context.CancelFunc
	conn      *grpc.ClientConn
	scheduler pb.SchedulerClient
	session   *pb.OpenSessionResponse
	outbox    *outbox
}

// Connect opens a session as one rank of the group "default".
func Connect(address, token string, rank, workers uint32) (*Client, error) {
	nonce := make([]byte, 16)
	if _, err := rand.Read(nonce); err != nil {
		return nil, err
	}
	conn, err := dial(address)
	if err != nil {
		return nil, err
	}
	c := &Client{conn: conn, scheduler: pb.NewSchedulerClient(conn)}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	if token != "" {
		c.ctx = metadata.AppendToOutgoingContext(c.ctx, "authorization", "Bearer "+token)
	}
	c.session, err = retry(c.ctx, c.scheduler.OpenSession, &pb.OpenSessionRequest{
		Group: "default", Workers: workers, Rank: &rank, Nonce: hex.EncodeToString(nonce),
	})
	if err != nil {
		c.cancel()
		conn.Close()
		return nil, fmt.Errorf("open a session at %s: %w", address, err)
	}
	c.outbox = newOutbox(c.ctx, c.session.Session, c.session.View)
	if c.session.Returning {
		c.Close()
		return nil, errors.New("this rank has left its group before; start every worker again")
	}
	go c.watch()
	return c, nil
}

// OpenTable creates or opens a table of float32 rows.
func (c *Client) OpenTable(spec *pb.TableSpec) (*Table, error) {
	opened, err := retry(c.ctx, c.scheduler.OpenTable, &pb.OpenTableRequest{Spec: spec, Session: c.session.Session})
	if err != nil {
		return nil, fmt.Errorf("open table %s: %w", spec.Name, err)
	}
	if dtype := opened.Table.Spec.GetDtype(); dtype != "float32" {
		return nil, fmt.Errorf("table %s holds %s, and this client only float32", spec.Name, dtype)
	}
	c.outbox.setView(opened.View)
	table := &Table{outbox: c.outbox, id: opened.Table.Id, dim: int(opened.Table.Spec.GetDim())}
	if opened.Table.Group == c.session.Group {
		table.clock = &pb.Clock{Generation: c.session.Generation}
		if opened.Table.Claimed > table.clock.Generation {
			table.clock.Generation = opened.Table.Claimed
		}
	}
	return table, nil
}

// Resends counts the batches that servers have reported missing.
func (c *Client) Resends() int64 { return c.outbox.resends.Load() }

// Close ends the session. Wait for every push first.
func (c *Client) Close() error {
	defer c.conn.Close()
	defer c.cancel()
	_, err := retry(c.ctx, c.scheduler.CloseSession, &pb.CloseSessionRequest{
		Session: c.session.Session, ClusterId: c.session.View.ClusterId,
	})
	return err
}

// watch keeps the session alive and the routes current, across restarts of the scheduler.
func (c *Client) watch() {
	request := &pb.WatchSessionRequest{Session: c.session.Session, ClusterId: c.session.View.ClusterId}
	for c.ctx.Err() == nil {
		stream, err := c.scheduler.WatchSession(c.ctx, request, grpc.WaitForReady(true))
		for err == nil {
			var response *pb.WatchSessionResponse
			if response, err = stream.Recv(); err == nil {
				c.outbox.setView(response.View)
			}
		}
		if isFinal(err) {
			c.outbox.end(err)
			return
		}
		time.Sleep(retryPause)
	}
}

// retry repeats a call that is safe to repeat.
func retry[Request, Response any](
	ctx context.Context, call func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		response, err := call(ctx, request, grpc.WaitForReady(true))
		if err == nil || isFinal(err) || ctx.Err() != nil {
			return response, err
		}
		time.Sleep(retryPause)
	}
}

// isFinal tells an answer from a broken connection, which gRPC reports under several codes.
func isFinal(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Internal, codes.Unknown:
		return false
	}
	return true
}

func dial(address string) (*grpc.ClientConn, error) {
	pauses := backoff.DefaultConfig
	pauses.BaseDelay, pauses.MaxDelay = retryPause, time.Second
	return grpc.Dial(address,
		grpc.WithInsecure(),
		grpc.WithNoProxy(),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: pauses, MinConnectTimeout: 5 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(32<<20)),
	)
}
