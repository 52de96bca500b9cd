// Train fits a small linear model as one worker of a group, over the Exchange stream.
//
//	psrpc launch --servers 2 --workers 2 -- build/train [STEPS]
package main

import (
	"context"
	"fmt"
	"log"
	"math"
	"os"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
	pb "psrpcexample/psrpcv1"
)

const (
	batchSize = 16
	timeout   = time.Minute
)

func main() {
	log.SetFlags(0)
	address := os.Getenv("PSRPC_SCHEDULER")
	if address == "" {
		log.Fatal("set PSRPC_SCHEDULER to the scheduler's HOST:PORT")
	}
	rank, workers := number(os.Getenv("PSRPC_RANK"), 0), number(os.Getenv("PSRPC_WORKERS"), 1)
	steps := uint32(100)
	if len(os.Args) > 1 {
		steps = number(os.Args[1], steps)
	}
	client, err := Connect(address, os.Getenv("PSRPC_TOKEN"), rank, workers)
	if err != nil {
		log.Fatal(err)
	}
	err = train(client, int(rank), int(workers), int(steps))
	if closeErr := client.Close(); err == nil {
		err = closeErr
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("resent %d batches\n", client.Resends())
}

func train(client *Client, rank, workers, steps int) error {
	weights, err := client.OpenTable(&pb.TableSpec{
		Name:        "example/weights",
		Consistency: proto.String("sync"),
		Optimizer:   &pb.Optimizer{Name: "sgd", Parameters: map[string]float64{"lr": 0.05}},
	})
	if err != nil {
		return err
	}
	visits, err := client.OpenTable(&pb.TableSpec{Name: "example/visits"})
	if err != nil {
		return err
	}
	var pushes []*Call
	for step := 0; step < steps; step++ {
		keys, labels := examples((step*workers + rank) * batchSize)
		// The last step's pushes are still in flight: the stream keeps this pull behind them.
		pull := weights.Pull(keys)
		if err := wait(append(pushes, pull)); err != nil {
			return err
		}
		gradients, ones, loss := make([]float32, len(keys)), make([]float32, len(keys)), float32(0)
		for i, label := range labels {
			residual := pull.Rows[2*i] + pull.Rows[2*i+1] - label
			gradients[2*i], gradients[2*i+1] = residual, residual
			ones[2*i], ones[2*i+1] = 1, 1
			loss += residual * residual / batchSize
		}
		pushes = []*Call{weights.Push(keys, gradients), visits.Push(keys, ones)}
		if step%10 == 0 {
			fmt.Printf("step %d loss %.6f\n", step, loss)
		}
	}
	return wait(pushes)
}

// examples makes a batch in which each label is the sum of two features' true weights.
func examples(first int) (keys []uint64, labels []float32) {
	for n := first; n < first+batchSize; n++ {
		a, b := n%32, 32+n%13
		keys = append(keys, math.MaxUint64-uint64(a), math.MaxUint64-uint64(b))
		labels = append(labels, float32(a+b)/32)
	}
	return keys, labels
}

func wait(calls []*Call) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for _, call := range calls {
		if err := call.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

func number(text string, fallback uint32) uint32 {
	if text == "" {
		return fallback
	}
	value, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		log.Fatalf("STEPS, PSRPC_RANK and PSRPC_WORKERS are whole numbers, not %q", text)
	}
	return uint32(value)
}
