apiVersion: v2
name: batchyard
description: Batched model serving, with an operator, a gateway, Redis and a shared-memory volume
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
