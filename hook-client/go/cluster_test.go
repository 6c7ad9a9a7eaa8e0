package lastcall_test

// These tests need the local cluster. `make test` starts it and runs them: see tests/e2e/go_client.rs.

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	lastcall "lastcall.internal/client"
)

// Each variable names a kubeconfig.
const (
	guarded      = "KUBECONFIG"
	createOnly   = "LASTCALL_TEST_CREATE_ONLY"   // the same cluster, for a user who cannot watch
	unanswered   = "LASTCALL_TEST_UNANSWERED"    // has the CRD, but no replica
	notInstalled = "LASTCALL_TEST_NOT_INSTALLED" // has no CRD
)

var (
	nodes      = schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
	pods       = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	clearances = schema.GroupVersionResource{Group: "lastcall.internal", Version: "v1alpha1", Resource: "nodeclearances"}
)

type object = map[string]any

type cluster struct {
	*testing.T
	*lastcall.Client
	config *rest.Config
	kube   dynamic.Interface
}

func connect(t *testing.T, variable string) cluster {
	// Checking another variable keeps these tests away from a developer's own KUBECONFIG.
	if os.Getenv(unanswered) == "" {
		t.Fatal("this test needs the local cluster: run `make test` in the repository's root")
	}
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv(variable))
	if err != nil {
		t.Fatal(err)
	}
	config.QPS = -1
	kube := dynamic.NewForConfigOrDie(config)
	return cluster{t, lastcall.New(kube), config, kube}
}

func (c cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c cluster) create(api dynamic.ResourceInterface, kind string, spec object) (string, error) {
	name := "go-" + rand.String(10)
	content := object{"apiVersion": "v1", "kind": kind, "metadata": object{"name": name}, "spec": spec}
	_, err := api.Create(c.Context(), &unstructured.Unstructured{Object: content}, metav1.CreateOptions{})
	return name, err
}

func (c cluster) cordonedNode() string {
	name, err := c.create(c.kube.Resource(nodes), "Node", object{"unschedulable": true})
	c.must(err)
	return name
}

func (c cluster) placePod(node string) (string, error) {
	spec := object{"nodeName": node, "containers": []any{object{"name": "main", "image": "none"}}}
	return c.create(c.kube.Resource(pods).Namespace("default"), "Pod", spec)
}

func (c cluster) clearancesOf(node string) (names []string) {
	list, err := c.kube.Resource(clearances).List(c.Context(), metav1.ListOptions{})
	c.must(err)
	for _, item := range list.Items {
		if name, _, _ := unstructured.NestedString(item.Object, "spec", "nodeName"); name == node {
			names = append(names, item.GetName())
		}
	}
	return names
}

func (c cluster) until(what string, holds func() bool) {
	c.Helper()
	check := func(context.Context) (bool, error) { return holds(), nil }
	if wait.PollUntilContextTimeout(c.Context(), 20*time.Millisecond, time.Minute, true, check) != nil {
		c.Fatalf("waited a minute until %s", what)
	}
}

func (c cluster) expect(outcome lastcall.Outcome, err error, verdict lastcall.Verdict, reason string) {
	c.Helper()
	if err != nil || outcome.Verdict != verdict || outcome.Reason != reason {
		c.Fatalf("want %s (%s), got %+v and error %v", verdict, reason, outcome, err)
	}
}

// pending starts a Clear, and returns once its clearance is stored.
func (c cluster) pending(ctx context.Context, client *lastcall.Client, node string) (string, func() (lastcall.Outcome, error)) {
	var outcome lastcall.Outcome
	failure := make(chan error, 1)
	go func() {
		var err error
		outcome, err = client.Clear(ctx, lastcall.Request{NodeName: node})
		failure <- err
	}()
	c.until("the clearance is stored", func() bool { return len(c.clearancesOf(node)) == 1 })
	return c.clearancesOf(node)[0], func() (lastcall.Outcome, error) {
		err := <-failure
		return outcome, err
	}
}

func TestSafeClosesTheNodeUntilItIsReleased(t *testing.T) {
	c := connect(t, guarded)
	node := c.cordonedNode()

	outcome, err := c.Clear(t.Context(), lastcall.Request{NodeName: node})

	c.expect(outcome, err, lastcall.Safe, "NodeEmpty")
	if _, err := c.placePod(node); !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), node) {
		t.Fatalf("a pod on the cleared node got %v", err)
	}
	for _, want := range []bool{true, false} {
		if released, err := c.Release(t.Context(), outcome.Name); err != nil || released != want {
			t.Fatalf("want released %v, got %v and error %v", want, released, err)
		}
	}
	c.until("a pod may land", func() bool { _, err := c.placePod(node); return err == nil })
}

func TestTheExampleDeletesOnlyTheEmptyNode(t *testing.T) {
	c := connect(t, guarded)
	empty, busy := c.cordonedNode(), c.cordonedNode()
	pod, err := c.placePod(busy)
	c.must(err)
	provider := &cloud{}

	c.must(Guarded{provider, c.Client}.DeleteInstance(t.Context(), empty))
	err = Guarded{provider, c.Client}.DeleteInstance(t.Context(), busy)

	if err == nil || !strings.Contains(err.Error(), "Abort") || !slices.Equal(provider.deleted, []string{empty}) {
		t.Fatalf("deleted %v, with error %v", provider.deleted, err)
	}
	outcome, err := c.Clear(t.Context(), lastcall.Request{NodeName: busy})
	c.expect(outcome, err, lastcall.Abort, "PodsPresent")
	if outcome.PodCount != 1 || outcome.Pods[0].Name != pod || outcome.Pods[0].State != "Bound" {
		t.Fatalf("the outcome does not name %s: %+v", pod, outcome)
	}
}

func TestAMissingOrReplacedNodeIsGone(t *testing.T) {
	c := connect(t, guarded)

	outcome, err := c.Clear(t.Context(), lastcall.Request{NodeName: strings.Repeat("n", 253)})
	c.expect(outcome, err, lastcall.Gone, "NodeNotFound")
	outcome, err = c.Clear(t.Context(), lastcall.Request{NodeName: c.cordonedNode(), NodeUID: "another"})
	c.expect(outcome, err, lastcall.Gone, "NodeReplaced")
}

func TestABadRequestNamesItsField(t *testing.T) {
	c := connect(t, guarded)
	for field, request := range map[string]lastcall.Request{
		"node name": {NodeName: "../x"},
		"Timeout":   {NodeName: "a", Timeout: 30},
		"TTL":       {NodeName: "a", TTL: 25 * time.Hour},
		"requester": {NodeName: "a", Requester: strings.Repeat("x", 257)},
	} {
		if _, err := c.Clear(t.Context(), request); !errors.Is(err, lastcall.ErrInvalid) || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
	if _, err := c.Release(t.Context(), ""); !errors.Is(err, lastcall.ErrInvalid) {
		t.Errorf("releasing no name: got %v", err)
	}
}

func TestAMissingRightOrInstallationIsAnError(t *testing.T) {
	request := lastcall.Request{NodeName: "go-absent"}
	if _, err := connect(t, createOnly).Clear(t.Context(), request); !apierrors.IsForbidden(err) {
		t.Errorf("without the right to watch: got %v", err)
	}
	if _, err := connect(t, notInstalled).Clear(t.Context(), request); !errors.Is(err, lastcall.ErrNotInstalled) {
		t.Errorf("without the CRD: got %v", err)
	}
}

func TestWithNoReplicaTheAnswerIsUnknownAndNothingIsLeft(t *testing.T) {
	c := connect(t, unanswered)
	node := c.cordonedNode()

	outcome, err := c.Clear(t.Context(), lastcall.Request{NodeName: node, Timeout: 2 * time.Second})

	c.expect(outcome, err, lastcall.Unknown, "NoAnswer")
	c.until("the clearance is deleted", func() bool { return len(c.clearancesOf(node)) == 0 })
}

func TestASilentServerGivesUnknownByTheDeadline(t *testing.T) {
	c := connect(t, unanswered)
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	c.must(err)
	defer silent.Close()
	client := lastcall.New(dynamic.NewForConfigOrDie(&rest.Config{Host: "http://" + silent.Addr().String()}))
	began := time.Now()

	outcome, err := client.Clear(t.Context(), lastcall.Request{NodeName: "a", Timeout: time.Second})

	c.expect(outcome, err, lastcall.Unknown, "NoAnswer")
	// The promise is 2 s. The rest is for a loaded machine, and well short of any other timeout.
	if took := time.Since(began); took < time.Second || took > 5*time.Second {
		t.Fatalf("took %v", took)
	}
}

func TestCancellingDeletesTheClearance(t *testing.T) {
	c := connect(t, unanswered)
	node := c.cordonedNode()
	ctx, cancel := context.WithCancel(t.Context())
	_, result := c.pending(ctx, c.Client, node)

	cancel()

	if _, err := result(); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	c.until("the clearance is deleted", func() bool { return len(c.clearancesOf(node)) == 0 })
}

func TestADeletedClearanceIsUnknown(t *testing.T) {
	c := connect(t, unanswered)
	name, result := c.pending(t.Context(), c.Client, c.cordonedNode())

	_, err := c.Release(t.Context(), name)

	c.must(err)
	outcome, err := result()
	c.expect(outcome, err, lastcall.Unknown, "Ended")
}

func TestTheVerdictArrivesThroughABrokenWatch(t *testing.T) {
	c := connect(t, unanswered)
	connections := make(chan net.Conn, 100)
	c.config = rest.CopyConfig(c.config)
	c.config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		connection, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			connections <- connection
		}
		return connection, err
	}
	watching := make(chan struct{}, 100)
	c.config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			response, err := next.RoundTrip(request)
			if request.URL.Query().Has("watch") {
				watching <- struct{}{}
			}
			return response, err
		})
	})
	name, result := c.pending(t.Context(), lastcall.New(dynamic.NewForConfigOrDie(c.config)), c.cordonedNode())
	<-watching

	c.must((<-connections).Close())
	verdict := []byte(`{"status": {"verdict": "Abort", "reason": "NodeOpen"}}`)
	_, err := c.kube.Resource(clearances).Patch(t.Context(), name, types.MergePatchType, verdict, metav1.PatchOptions{}, "status")

	c.must(err)
	outcome, err := result()
	c.expect(outcome, err, lastcall.Abort, "NodeOpen")
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }
