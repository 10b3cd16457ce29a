# Build the image from the Dockerfile, and push it where the cluster can pull it.
image: tilewire:rocm
imagePullSecrets: []

# Read at start. Several keys go in one value, with commas between them.
apiKey:
  secretName: tilewire
  secretKey: api-key

# With more than one, a proxy keeps each Tilewire-Space on its own replica. A change restarts them all.
replicas: 1

# The GPUs of each replica. For the CUDA image, use nvidia.com/gpu; for the CPU image, a count of 0.
gpu:
  resource: amd.com/gpu
  count: 1
  # The group that owns /dev/kfd on the nodes (stat -c %g /dev/kfd), since the service does not run as root.
  groups: [109]

# Flags of `tilewire serve`, such as max_resident_bytes: 100GiB.
settings: {}
drainTimeoutSeconds: 25

# Request bodies and responses take up to 8 GiB more for each HTTP process, under the default max_queued_bytes.
resources:
  requests: {cpu: "2", memory: 8Gi}
nodeSelector: {}
tolerations: []
affinity: {}
# For example, for a `preload` directory.
volumes: []
volumeMounts: []

service:
  type: ClusterIP
  port: 8000

proxy:
  image: docker.io/library/haproxy:3.2-alpine
  replicas: 2
  clusterDomain: cluster.local
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# For stateless use only: the service then rejects requests that would write state. Preloaded tensors still work.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  # This metric needs an adapter, such as prometheus-adapter, that offers it to the cluster.
  metrics:
    - type: Pods
      pods:
        metric: {name: tilewire_active_requests}
        target: {type: AverageValue, averageValue: "4"}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels for all three, such as the `release` that kube-prometheus-stack looks for.
  labels: {}
