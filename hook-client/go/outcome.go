package lastcall

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

// Verdict says whether a node may be terminated. Only [Safe] is permission.
type Verdict string

const (
	// Safe means that no workload pod is on the node, and none can land while the clearance stands.
	Safe Verdict = "Safe"
	// Abort means that a pod is there or on its way, or the node is neither tainted nor cordoned.
	Abort Verdict = "Abort"
	// Gone means no such node, or another node under that name. A mistyped name looks the same.
	Gone Verdict = "Gone"
	// Unknown means that it could not be shown in time.
	Unknown Verdict = "Unknown"
)

// Outcome is a verdict with its grounds.
type Outcome struct {
	// Name is the clearance's name, unless none was created. It is always set with [Safe].
	Name string `json:"name,omitempty"`
	// NodeName is the node that was asked about.
	NodeName string `json:"nodeName"`
	// NodeUID is the UID of the node that was judged.
	NodeUID string `json:"nodeUID,omitempty"`
	// Verdict is the answer.
	Verdict Verdict `json:"verdict"`
	// Reason says why in one word, such as "PodsPresent". Later releases may add reasons.
	Reason string `json:"reason"`
	// Message says why, and what to do next, for people.
	Message string `json:"message"`
	// Pods holds the first 20 pods that stand in the way.
	Pods []Pod `json:"pods,omitempty"`
	// PodCount is how many pods stand in the way.
	PodCount int `json:"podCount"`
}

// Pod is a pod that keeps a node from being cleared.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID is empty if the placement did not name one.
	UID string `json:"uid,omitempty"`
	// State is "Bound", or "InFlight" for a placement that may still be stored.
	State string `json:"state"`
}

func unknown(reason, message string) Outcome {
	return Outcome{Verdict: Unknown, Reason: reason, Message: message}
}

// judge gives what a caller may be told of a clearance, or nil while it is pending. ttlLeft is
// counted from before the request.
func judge(clearance *unstructured.Unstructured, ttlLeft time.Duration) (*Outcome, error) {
	status, _ := clearance.Object["status"].(map[string]any)
	if status == nil {
		return nil, nil
	}
	var outcome Outcome
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(status, &outcome); err != nil {
		return nil, fmt.Errorf("could not read the clearance: %w", err)
	}
	switch {
	case status["endedAt"] != nil && (outcome.Verdict == "" || outcome.Verdict == Safe):
		outcome = unknown("Ended", "the clearance ended before it could be used; ask again")
	case outcome.Verdict == Safe && ttlLeft <= 0:
		outcome = unknown("Ended", "the verdict came after the clearance's TTL; ask again with a longer one")
	case outcome.Verdict == "":
		return nil, nil
	}
	return &outcome, nil
}
