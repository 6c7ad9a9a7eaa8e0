package lastcall_test

import (
	"context"
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"k8s.io/client-go/dynamic"

	lastcall "lastcall.internal/client"
)

// The released names, with their types. The compiler checks them.
var (
	_ func(dynamic.Interface) *lastcall.Client = lastcall.New

	_ interface {
		Clear(context.Context, lastcall.Request) (lastcall.Outcome, error)
		Release(context.Context, string) (bool, error)
	} = (*lastcall.Client)(nil)

	_ = []error{lastcall.ErrInvalid, lastcall.ErrNotInstalled}
	_ = lastcall.Request{NodeName: "", NodeUID: "", Requester: "", Timeout: time.Second, TTL: time.Second}
)

func TestReleasedVerdictsAndJSONFieldsAreKept(t *testing.T) {
	for name, verdict := range map[string]lastcall.Verdict{
		"Safe": lastcall.Safe, "Abort": lastcall.Abort, "Gone": lastcall.Gone, "Unknown": lastcall.Unknown,
	} {
		if string(verdict) != name {
			t.Errorf("%s is %q", name, verdict)
		}
	}
	var got lastcall.Outcome
	released := `{"name": "a", "nodeName": "b", "nodeUID": "c", "verdict": "Abort", "reason": "d", "message": "e",
		"podCount": 1, "pods": [{"namespace": "f", "name": "g", "uid": "h", "state": "i"}]}`
	if err := json.Unmarshal([]byte(released), &got); err != nil {
		t.Fatal(err)
	}
	want := lastcall.Outcome{
		Name: "a", NodeName: "b", NodeUID: "c", Verdict: lastcall.Abort, Reason: "d", Message: "e",
		PodCount: int(1), Pods: []lastcall.Pod{{Namespace: "f", Name: "g", UID: "h", State: "i"}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
