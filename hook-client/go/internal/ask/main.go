// Ask prints the Go client's outcome for one node, so that the chaos run can call it.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	lastcall "lastcall.internal/client"
)

func main() {
	request := lastcall.Request{Requester: "Go client"}
	flag.StringVar(&request.NodeName, "node", "", "the node's name")
	flag.StringVar(&request.NodeUID, "uid", "", "the node's UID")
	flag.DurationVar(&request.Timeout, "timeout", 0, "how long to wait for a verdict")
	flag.DurationVar(&request.TTL, "ttl", 0, "how long Safe stands")
	flag.Parse()

	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		log.Fatal(err)
	}
	outcome, err := lastcall.New(dynamic.NewForConfigOrDie(config)).Clear(context.Background(), request)
	if err != nil {
		log.Fatal(err)
	}
	if err := json.NewEncoder(os.Stdout).Encode(outcome); err != nil {
		log.Fatal(err)
	}
}
