// Package lastcall asks lastcall whether a Kubernetes node may be terminated.
//
// Taint or cordon the node, call [Client.Clear], and terminate the machine only on [Safe]. The
// caller needs create, list, watch and delete on nodeclearances.lastcall.internal.
//
// The module has no public home. Copy this directory or the repository next to your own, and run:
//
//	go mod edit -replace lastcall.internal/client=../lastcall/hook-client/go
//	go mod tidy
package lastcall

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
)

const (
	// Members count the timeout from when they see the clearance, which is a little later.
	verdictGrace = 250 * time.Millisecond
	// With verdictGrace, this keeps within the second that Clear promises.
	cleanupWait    = 500 * time.Millisecond
	releaseTimeout = 10 * time.Second
)

var resource = schema.GroupVersionResource{
	Group: "lastcall.internal", Version: "v1alpha1", Resource: "nodeclearances",
}

var (
	// ErrInvalid is wrapped by the error for a malformed request, whose text names the field.
	ErrInvalid = errors.New("invalid request")
	// ErrNotInstalled means that the cluster has no NodeClearance resource.
	ErrNotInstalled = errors.New("lastcall is not installed in this cluster")
)

// Client asks for clearances through the Kubernetes API. It is safe for concurrent use.
type Client struct {
	api dynamic.ResourceInterface
}

// New returns a client that acts with the credentials and the rate limit of kube.
func New(kube dynamic.Interface) *Client {
	return &Client{api: kube.Resource(resource)}
}

// Clear creates a clearance and waits for its verdict. An error is never permission.
//
// It returns within the request's timeout plus one second, whatever the API server does and whether
// or not lastcall is running. With no verdict by then the answer is [Unknown], and the clearance is
// deleted. If ctx ends first, the clearance is deleted too, and the error is ctx's.
//
// [Safe] stands for the request's TTL, counted from before this call, unless the clearance is
// released or the node is neither tainted nor cordoned any more.
func (c *Client) Clear(ctx context.Context, request Request) (Outcome, error) {
	began := time.Now()
	request, err := request.checked()
	if err = errors.Join(err, ctx.Err()); err != nil {
		return Outcome{}, err
	}
	waiting, cancel := context.WithDeadline(ctx, began.Add(request.Timeout+verdictGrace))
	defer cancel()

	clearance := request.clearance()
	created, err := c.create(waiting, clearance)
	if refusal := refused(err); refusal != nil {
		return Outcome{}, refusal
	}
	var outcome Outcome
	if err == nil {
		outcome, err = c.await(waiting, created, began.Add(request.TTL))
	}
	timedOut := waiting.Err() != nil
	// Abort, Gone and a member's Unknown have ended already, and stay as the audit trail.
	if err != nil || ctx.Err() != nil {
		c.discard(ctx, clearance.GetName())
	}
	switch {
	case ctx.Err() != nil:
		return Outcome{}, ctx.Err()
	case err != nil && !timedOut:
		return Outcome{}, err
	case err != nil:
		outcome = unknown("NoAnswer", fmt.Sprintf(
			"no verdict from lastcall within %v; run `kubectl lastcall doctor` to see why", request.Timeout))
	}
	outcome.NodeName = request.NodeName
	if created != nil {
		outcome.Name = created.GetName()
	}
	return outcome, nil
}

// Release deletes a clearance, which reopens its node unless a taint or another clearance closes
// it. It reports whether there was one, and gives up after 10 s. Call it only if the machine will
// not be terminated after all: a clearance ends by itself when its node is gone.
func (c *Client) Release(ctx context.Context, clearance string) (bool, error) {
	if err := checkName("clearance", clearance); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	err := c.api.Delete(ctx, clearance, metav1.DeleteOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return false, fmt.Errorf("could not release the clearance: %w", err)
	}
	return err == nil, nil
}

// create outlasts a cancellation by a moment: a create that is given up at once could be stored
// after its own deletion.
func (c *Client) create(ctx context.Context, clearance *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	creating, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		if ctx.Err() == context.Canceled {
			time.Sleep(cleanupWait)
		}
		cancel()
	})()
	created, err := c.api.Create(creating, clearance, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("could not create the clearance: %w", err)
	}
	return created, nil
}

// refused gives the error for a create that was certainly not stored, and otherwise nil.
func refused(err error) error {
	var status *apierrors.StatusError
	switch {
	// A conflict may be a retry meeting its own first attempt.
	case !errors.As(err, &status), status.ErrStatus.Code/100 != 4, status.ErrStatus.Code == http.StatusConflict:
		return nil
	case apierrors.IsNotFound(err):
		return ErrNotInstalled
	case apierrors.IsInvalid(err):
		return fmt.Errorf("%w: %w", ErrInvalid, status)
	}
	return err
}

// discard deletes a clearance that nobody will use. If that fails, it ends at its timeout or TTL.
func (c *Client) discard(ctx context.Context, name string) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, _ = c.Release(context.WithoutCancel(ctx), name)
	}()
	select {
	case <-done:
	case <-time.After(cleanupWait):
	}
}
