package lastcall_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	lastcall "lastcall.internal/client"
)

// Provider is the part of an autoscaler that talks to the cloud.
type Provider interface {
	DeleteInstance(ctx context.Context, nodeName string) error
}

// Guarded is a Provider that deletes only what lastcall has cleared.
type Guarded struct {
	Provider
	Lastcall *lastcall.Client
}

// DeleteInstance expects the autoscaler to have tainted or cordoned the node.
func (g Guarded) DeleteInstance(ctx context.Context, nodeName string) error {
	request := lastcall.Request{NodeName: nodeName, Requester: "my-autoscaler", TTL: 10 * time.Minute}
	// Safe stands for the TTL from now, so the deletion must not go on for longer.
	ctx, cancel := context.WithTimeout(ctx, request.TTL)
	defer cancel()

	outcome, err := g.Lastcall.Clear(ctx, request)
	if err != nil {
		return err
	}
	if outcome.Verdict != lastcall.Safe {
		return fmt.Errorf("not deleting %s: %s: %s", nodeName, outcome.Verdict, outcome.Message)
	}
	// Even after an error the machine may be going, so the clearance is not released.
	return g.Provider.DeleteInstance(ctx, nodeName)
}

// cloud stands for your provider.
type cloud struct{ deleted []string }

func (c *cloud) DeleteInstance(_ context.Context, nodeName string) error {
	c.deleted = append(c.deleted, nodeName)
	return nil
}

// Wrap the provider's delete call, and an autoscaler gives a scale-down up when a pod has slipped in.
func Example() {
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	provider := Guarded{&cloud{}, lastcall.New(dynamic.NewForConfigOrDie(config))}

	if err := provider.DeleteInstance(context.Background(), "ip-10-0-1-7"); err != nil {
		log.Print(err)
	}
}
