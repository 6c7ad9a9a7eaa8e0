package lastcall

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	retryAfter = 250 * time.Millisecond
	// A starting API server refuses calls until it has loaded its RBAC rules, so one refusal does
	// not show that the caller lacks the right.
	refusalsToBelieve = 8
)

// await follows a clearance until it has an outcome, through broken watches and API server restarts.
func (c *Client) await(ctx context.Context, created *unstructured.Unstructured, expiry time.Time) (Outcome, error) {
	refusals := 0
	for version := created.GetResourceVersion(); ; version = "" {
		outcome, err := c.watchOnce(ctx, created.GetName(), version, expiry)
		if outcome != nil {
			return *outcome, nil
		}
		if !apierrors.IsForbidden(err) && !apierrors.IsUnauthorized(err) {
			refusals = 0
		} else if refusals++; refusals == refusalsToBelieve {
			return Outcome{}, fmt.Errorf("could not watch the clearance: %w", err)
		}
		select {
		case <-ctx.Done():
			return Outcome{}, ctx.Err()
		case <-time.After(retryAfter):
		}
	}
}

// watchOnce starts after version or, if that is empty, from a consistent read.
func (c *Client) watchOnce(ctx context.Context, name, version string, expiry time.Time) (*Outcome, error) {
	deleted := unknown("Ended", "the clearance was deleted; ask again")
	options := metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: version}
	if version == "" {
		list, err := c.api.List(ctx, options)
		if err != nil {
			return nil, err
		}
		if len(list.Items) == 0 {
			return &deleted, nil
		}
		if outcome, err := judge(&list.Items[0], time.Until(expiry)); outcome != nil || err != nil {
			return outcome, err
		}
		options.ResourceVersion = list.GetResourceVersion()
	}
	watcher, err := c.api.Watch(ctx, options)
	if err != nil {
		return nil, err
	}
	defer watcher.Stop()
	for event := range watcher.ResultChan() {
		clearance, ok := event.Object.(*unstructured.Unstructured)
		if !ok || event.Type == watch.Error {
			return nil, apierrors.FromObject(event.Object)
		}
		if event.Type == watch.Deleted {
			return &deleted, nil
		}
		if outcome, err := judge(clearance, time.Until(expiry)); outcome != nil || err != nil {
			return outcome, err
		}
	}
	return nil, nil
}
