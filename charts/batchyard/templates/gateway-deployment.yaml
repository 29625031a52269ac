apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchyard-gateway
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "gateway") | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels:
      {{- include "batchyard.selector" "gateway" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "batchyard.selector" "gateway" | nindent 8 }}
    spec:
      {{- include "batchyard.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: gateway
          image: {{ include "batchyard.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [batchyard, gateway]
          env:
            {{- include "batchyard.commonEnv" . | nindent 12 }}
            - name: BATCHYARD_HOST
              value: 0.0.0.0
            - name: BATCHYARD_PORT
              value: "8000"
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            {{- toYaml .Values.gateway.resources | nindent 12 }}
          {{- include "batchyard.containerSecurity" . | nindent 10 }}
          {{- include "batchyard.scratchMounts" . | nindent 10 }}
      {{- include "batchyard.scratchVolumes" . | nindent 6 }}
