package lastcall

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

func TestSafeIsPassedOnOnlyWhileTheClearanceStands(t *testing.T) {
	const ended = "2030-01-01T00:00:00Z"
	type status = map[string]any
	for _, test := range []struct {
		status  status
		ttlLeft time.Duration
		want    string
	}{
		{nil, time.Second, "pending"},
		{status{"acks": []any{}}, time.Second, "pending"},
		{status{"endedAt": ended}, time.Second, "Unknown Ended"},
		{status{"verdict": "Safe", "reason": "NodeEmpty", "later": true}, time.Second, "Safe NodeEmpty"},
		{status{"verdict": "Safe", "reason": "NodeEmpty"}, 0, "Unknown Ended"},
		{status{"verdict": "Safe", "endedAt": ended}, time.Second, "Unknown Ended"},
		{status{"verdict": "Abort", "reason": "Later", "endedAt": ended}, -time.Second, "Abort Later"},
		{status{"verdict": "Safe", "pods": "none"}, time.Second, "error"},
	} {
		outcome, err := judge(&unstructured.Unstructured{Object: status{"status": test.status}}, test.ttlLeft)
		got := "pending"
		if err != nil {
			got = "error"
		} else if outcome != nil {
			got = string(outcome.Verdict) + " " + outcome.Reason
		}
		if got != test.want {
			t.Errorf("%v with %v left: got %s, want %s", test.status, test.ttlLeft, got, test.want)
		}
	}
}
