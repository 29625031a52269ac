# The cluster of `make kind-up`, and of `make e2e` where Docker works.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    # Both nodes take pods, so that the scheduler has a choice to make.
    kubeadmConfigPatches:
      - |
        kind: InitConfiguration
        nodeRegistration:
          taints: []
    # The gateway's NodePort, as http://127.0.0.1:30080.
    extraPortMappings:
      - containerPort: 30080
        hostPort: 30080
        listenAddress: 127.0.0.1
      # The gateway of tests/e2e/test_upgrade.py, which has a release of its own.
      - containerPort: 30081
        hostPort: 30081
        listenAddress: 127.0.0.1
  - role: worker
