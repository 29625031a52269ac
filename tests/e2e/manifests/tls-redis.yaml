# A Redis that is not the chart's. It speaks only TLS, with the certificate and password of the Secret `outside`.
apiVersion: v1
kind: Service
metadata:
  name: outside
spec:
  selector: {app: outside}
  ports:
    - {port: 6380}
---
apiVersion: v1
kind: Pod
metadata:
  name: outside
  labels: {app: outside}
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: redis
      image: $image
      command:
        - sh
        - -c
        - >-
          exec redis-server --port 0 --tls-port 6380 --tls-cert-file /tls/ca.crt --tls-key-file /tls/key
          --tls-auth-clients no --requirepass "$$(cat /tls/password)" --save ""
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tls, mountPath: /tls}
  volumes:
    - name: tls
      secret: {secretName: outside}
