apiVersion: v2
name: lastcall
description: Keeps a Kubernetes scale-down from killing pods that the autoscaler did not know about.
type: application
version: 0.4.0
appVersion: "0.4.0"
kubeVersion: ">=1.23.0-0"
keywords: [autoscaling, admission-webhook, cluster-autoscaler, karpenter]
