# Needs KEDA, a Prometheus that scrapes the pods, and the config with its handler:
#   kubectl create configmap caddis --from-file=config.toml --from-file=price.wasm
# The config must have admin.listen = "0.0.0.0:9464". A ConfigMap holds 1 MiB; put larger handlers
# in the image.
# For webhooks it must have ingress.listen = "0.0.0.0:8080", and their secrets come from:
#   kubectl create secret generic caddis --from-literal=HOOK_SECRET=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: caddis
spec:
  selector:
    matchLabels: { app: caddis }
  template:
    metadata:
      labels: { app: caddis }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # Longer than preStop and drain_timeout together.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      containers:
        - name: caddis
          image: caddis
          imagePullPolicy: IfNotPresent
          env:
            - { name: NATS_URL, value: "nats://nats:4222" }
            - { name: CADDIS_LOG_FORMAT, value: json }
          envFrom:
            - secretRef: { name: caddis, optional: true }
          ports:
            - { name: admin, containerPort: 9464 }
            - { name: webhooks, containerPort: 8080 }
          # A pod gets requests for a moment after it is told to stop.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          # The port opens once the handlers are compiled.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
          resources:
            requests: { cpu: "1", memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/caddis, readOnly: true }
            - { name: cache, mountPath: /var/cache }
      volumes:
        - { name: config, configMap: { name: caddis } }
        - { name: cache, emptyDir: {} }
---
# Only for webhooks. Point an Ingress or a Gateway that ends TLS at it.
apiVersion: v1
kind: Service
metadata:
  name: caddis-webhooks
spec:
  selector: { app: caddis }
  ports:
    - { name: http, port: 80, targetPort: webhooks }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: caddis
spec:
  scaleTargetRef: { name: caddis }
  # The hosts report the metrics, so one must run.
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        # More hosts do nothing for a paused pipeline, so its backlog is left out.
        query: sum(max by (pipeline) (caddis_backlog_messages + caddis_unacked_messages) unless max by (pipeline) (caddis_paused) == 1) or vector(0)
        threshold: "10000"
