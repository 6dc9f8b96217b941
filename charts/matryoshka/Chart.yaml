apiVersion: v2
name: matryoshka
description: A Kubernetes operator that hosts control planes as pods
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [control-plane, multi-tenancy, operator]
