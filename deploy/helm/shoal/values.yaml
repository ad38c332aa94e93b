# Build the two images with deploy/Containerfile, push them, and name your registry here.
image:
  registry: ""
  repository: shoal
  tag: "" # The chart's appVersion.
  digest: "" # Replaces the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

fullnameOverride: ""
clusterDomain: cluster.local
# The daemons' keys in etcd start with /shoal/CLUSTER/. By default it is NAMESPACE.RELEASE.
cluster: ""
# Set it where pods have IPv6 addresses first.
ipv6: false
logLevel: info
logFormat: json

# A model to serve from the start. More can be added with `shoal model add`.
model:
  source: "" # OWNER/NAME[:TAG][@REVISION] on the hub, or a folder or GGUF file under /models.
  name: ""
  quant: ""
  kvType: "" # f16, which is the default, bf16, q8_0 or q4_0.
  replicas: 0 # As many as the workers allow.
  tp: 1 # Workers that divide each layer of a replica, or auto.
  pp: 1 # Stages of a replica, each of `tp` workers.
  ep: 1 # From 2, that many workers hold a mixture's experts for all its replicas.
  expertReplicas: 1 # Copies of each expert, on different nodes.
  expertDispatch: direct # Or relay, through the coordinators.
  maxContext: 0 # What the model and memory allow.
  selector: ""

# Any volume, mounted read-only at /models in every daemon, such as
#   persistentVolumeClaim: {claimName: models}
modelVolume: {}

hub:
  endpoint: "" # A mirror's URL.
  offline: false
  tokenSecret: {name: "", key: token}

# With no name, the chart makes a key, and keeps it through upgrades.
clusterKeySecret: {name: "", key: key}

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  annotations: {}

# Lets only this release's pods reach the workers and the bundled etcd, which has no password.
networkPolicy:
  enabled: true

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

coordinator:
  replicas: 2
  maxUnavailable: 1
  drainTimeoutSeconds: 60
  kvReplicas: 1 # With 2, a running request's KV is copied to a worker on another node.
  config: {} # Keys of the configuration file, such as max-queue: 256.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}
  antiAffinity: preferred # Or required, or none. `affinity` replaces it.
  affinity: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

worker:
  replicas: 2
  maxUnavailable: 1
  minReadySeconds: 10
  drainTimeoutSeconds: 60
  config: {} # Such as max-batch: 32, or label: {pool: large}.
  # A worker takes its threads and its memory budget from the limits.
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {cpu: 2, memory: 4Gi}
  # A worker on each of a pod's GPUs, from an image built with CUDA, and never on the CPU. The memory
  # budget is then the GPU's. examples/ has values for a model that spans nodes.
  gpu:
    enabled: false
    count: 1 # All of a node's. Above 1, antiAffinity `preferred` becomes `required`.
    resource: nvidia.com/gpu
    runtimeClassName: ""
    nccl: {} # NCCL's variables, such as NCCL_DEBUG: INFO.
    rdma:
      resources: {} # Such as rdma/rdma_shared_device_a: 1.
      ipcLock: false # Adds IPC_LOCK, which the security level `restricted` forbids.
  hostNetwork: false # NetworkPolicies cannot tell such pods from their nodes.
  # /dev/shm, through which a pod's ranks exchange. What is used counts against the memory limit.
  sharedMemory: 1Gi
  # For downloads and packed weights, so that a restart is quick.
  persistence: {enabled: true, size: 20Gi, storageClassName: ""}
  # A volume for cached KV, best on a local SSD. Unless it is persistent, it ends with its pod.
  kvDisk: {enabled: false, sizeGiB: 50, persistent: true, storageClassName: ""}
  antiAffinity: preferred
  affinity: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# With any replicas, this pool computes long prompts, and the workers above decode. It takes the
# values of `worker`, and any of them may be replaced here, such as resources or nodeSelector.
prefill:
  replicas: 0

# Workers that only host experts, for models with `ep`. They too take the values of `worker`.
experts:
  replicas: 0

etcd:
  # The URLs of an etcd of your own. With any, none is bundled, and the rest has no effect.
  endpoints: []
  replicas: 3 # 1, 3 or 5, for the life of the release.
  image:
    registry: "" # That of `image`.
    repository: shoal-etcd
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  persistence: {enabled: true, size: 4Gi, storageClassName: ""}
  antiAffinity: preferred
  affinity: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
