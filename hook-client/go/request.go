package lastcall

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Request asks about one node, which must already be tainted for removal or cordoned.
type Request struct {
	// NodeName is the node to clear.
	NodeName string
	// NodeUID is optional. Another UID under that name gives [Gone].
	NodeUID string
	// Requester is optional, for the record.
	Requester string
	// Timeout is how long to wait for a verdict: 1 s to 10 min in whole seconds, 60 s if zero.
	Timeout time.Duration
	// TTL is how long [Safe] stands, counted from before the call: 1 s to 24 h in whole seconds,
	// 10 min if zero.
	TTL time.Duration
}

// checked fills in the defaults, and rounds the durations down to what the server will be told.
func (r Request) checked() (Request, error) {
	r.Timeout = cmp.Or(r.Timeout, time.Minute)
	r.TTL = cmp.Or(r.TTL, 10*time.Minute)
	if r.Timeout < time.Second || r.Timeout > 10*time.Minute {
		return r, fmt.Errorf("%w: Timeout must be from 1s to 10m, not %v", ErrInvalid, r.Timeout)
	}
	if r.TTL < time.Second || r.TTL > 24*time.Hour {
		return r, fmt.Errorf("%w: TTL must be from 1s to 24h, not %v", ErrInvalid, r.TTL)
	}
	r.Timeout, r.TTL = r.Timeout.Truncate(time.Second), r.TTL.Truncate(time.Second)
	return r, checkName("node", r.NodeName)
}

func checkName(what, name string) error {
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("%w: %.80q is not a %s name", ErrInvalid, name, what)
	}
	return nil
}

// clearance is named here, not with generateName, so that a create whose answer was lost can still
// be undone.
func (r Request) clearance() *unstructured.Unstructured {
	spec := map[string]any{
		"nodeName":       r.NodeName,
		"timeoutSeconds": int64(r.Timeout / time.Second),
		"ttlSeconds":     int64(r.TTL / time.Second),
	}
	if r.NodeUID != "" {
		spec["nodeUID"] = r.NodeUID
	}
	if r.Requester != "" {
		spec["requester"] = r.Requester
	}
	host, _, _ := strings.Cut(r.NodeName, ".")
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": resource.GroupVersion().String(),
		"kind":       "NodeClearance",
		"metadata":   map[string]any{"name": fmt.Sprintf("%.54s-%s", host, rand.String(8))},
		"spec":       spec,
	}}
}
