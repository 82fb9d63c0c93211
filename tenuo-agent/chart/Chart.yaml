apiVersion: v2
name: tenuo-agent
description: Fences OpenShell sandboxes with eBPF and checks Tenuo warrants
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
