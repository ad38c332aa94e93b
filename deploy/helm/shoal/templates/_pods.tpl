{{/* What the pods share. Each takes a part, as in _names.tpl. */}}

{{- define "shoal.podMetadata" -}}
{{- $values := default (get .root.Values .name) .values -}}
labels:
  {{- merge (include "shoal.selector" . | fromYaml) $values.podLabels | toYaml | nindent 2 }}
{{- $annotations := deepCopy $values.podAnnotations }}
{{- if ne .name "etcd" }}
{{- $_ := set $annotations "checksum/config" (include "shoal.config" . | sha256sum) }}
{{- end }}
{{- with $annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "shoal.podSettings" -}}
{{- $values := default (get .root.Values .name) .values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- $settings := pick $values "nodeSelector" "tolerations" "priorityClassName" "affinity" "hostNetwork" }}
{{- if $values.hostNetwork }}{{ $_ := set $settings "dnsPolicy" "ClusterFirstWithHostNet" }}{{ end }}
{{- $apart := eq $values.antiAffinity "required" }}
{{- if dig "gpu" "enabled" false $values }}
{{- $taint := dict "key" $values.gpu.resource "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $settings "tolerations" (append $values.tolerations $taint) }}
{{- $_ = set $settings "runtimeClassName" $values.gpu.runtimeClassName }}
{{- $apart = or $apart (gt (int $values.gpu.count) 1) }}
{{- end }}
{{- range $key, $value := $settings }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- if and (not $values.affinity) (ne $values.antiAffinity "none") }}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "shoal.selector" . | fromYaml)) }}
affinity:
  podAntiAffinity:
    {{- if $apart }}
    requiredDuringSchedulingIgnoredDuringExecution: {{- list $term | toYaml | nindent 6 }}
    {{- else }}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm: {{- toYaml $term | nindent 10 }}
    {{- end }}
{{- end }}
{{- end -}}

{{/* A daemon's file. All is in its own section, so other commands run in the pod ignore it. */}}
{{- define "shoal.config" -}}
{{- $all := .root.Values -}}
{{- $values := default (get $all .name) .values -}}
{{- $section := dict "etcd" (include "shoal.etcdEndpoints" .root) "cluster" (include "shoal.cluster" .root) -}}
{{- $_ := set $section "log-level" $all.logLevel -}}
{{- $_ = set $section "log-format" $all.logFormat -}}
{{- $_ = set $section "drain-timeout" (int $values.drainTimeoutSeconds) -}}
{{- if dig "gpu" "enabled" false $values -}}
{{- $_ = set $section "device" "cuda:all" -}}
{{- if not (hasPrefix "cuda" (dig "config" "device" "cuda" $values)) -}}
{{- fail "with gpu.enabled, config.device must be a GPU: a pod that holds GPUs never falls back to the CPU" -}}
{{- end -}}
{{- end -}}
{{- if dig "kvDisk" "enabled" false $values -}}
{{- $_ = set $section "kv-disk" "/kv" -}}
{{- /* The rest is for the file system, and for blocks that are being written. */ -}}
{{- $_ = set $section "kv-disk-limit" (printf "%dMiB" (div (mul $values.kvDisk.sizeGiB 1024 9) 10)) -}}
{{- end -}}
{{- if eq .name "coordinator" }}{{ $_ = set $section "kv-replicas" (int $values.kvReplicas) }}{{ end -}}
{{- if and (eq .name "coordinator") $all.model.source -}}
{{- $model := $all.model -}}
{{- range $key, $value := dict "model" $model.source "name" $model.name "quant" $model.quant "kv-type" $model.kvType "replicas" (int $model.replicas) "max-context" (int $model.maxContext) "selector" $model.selector -}}
{{- if $value }}{{ $_ = set $section $key $value }}{{ end -}}
{{- end -}}
{{- range $key, $value := dict "tp" $model.tp "pp" $model.pp "ep" (int $model.ep) "expert-replicas" (int $model.expertReplicas) -}}
{{- if ne (toString $value) "1" }}{{ $_ = set $section $key $value }}{{ end -}}
{{- end -}}
{{- if ne $model.expertDispatch "direct" }}{{ $_ = set $section "expert-dispatch" $model.expertDispatch }}{{ end -}}
{{- end -}}
{{- dict "version" 1 .name (mergeOverwrite $section $values.config) | toYaml -}}
{{- end -}}

{{/* Takes a part and the key for the numbers. The worker on cuda:N adds N to its pod's ports. */}}
{{- define "shoal.ports" -}}
{{- $part := first . -}}
{{- $key := last . -}}
{{- range $index := until (default 1 $part.workers) -}}
{{- range $name := list "grpc" "data" "relay" -}}
{{- with get $part $name -}}
- {name: {{ $name }}{{ if $index }}-{{ $index }}{{ end }}, {{ $key }}: {{ add . $index }}}
{{ end -}}
{{- end -}}
{{- end -}}
- {name: http, {{ $key }}: {{ $part.http }}}
{{- end -}}

{{/* A daemon's container. The part also has "grpc" and "http", its ports, and "data" or "relay". */}}
{{- define "shoal.daemon" -}}
{{- $all := .root.Values -}}
{{- $values := default (get $all .name) .values -}}
{{- $onGpus := dig "gpu" "enabled" false $values -}}
name: {{ .name }}
{{ include "shoal.image" (dict "root" .root "image" $all.image) }}
command: [shoal, {{ .name }}]
args:
  - --config=/etc/shoal/config/{{ .name }}.yaml
  - --cluster-key-file=/etc/shoal/key/cluster.key
  - --id=$(POD_NAME)
  - --host=$(NODE_NAME)
  - --grpc={{ include "shoal.anyAddress" .root }}:{{ .grpc }}
  - --http={{ include "shoal.anyAddress" .root }}:{{ .http }}
  - --advertise={{ ternary "[$(POD_IP)]" "$(POD_IP)" $all.ipv6 }}:{{ .grpc }}
  {{- with .data }}
  - --data={{ include "shoal.anyAddress" $.root }}:{{ . }}
  - --advertise-data={{ ternary "[$(POD_IP)]" "$(POD_IP)" $all.ipv6 }}:{{ . }}
  {{- end }}
  {{- with .relay }}
  - --relay={{ include "shoal.anyAddress" $.root }}:{{ . }}
  {{- end }}
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: XDG_CACHE_HOME, value: /cache}
  {{- with $all.hub.endpoint }}
  - {name: HF_ENDPOINT, value: {{ quote . }}}
  {{- end }}
  {{- if $all.hub.offline }}
  - {name: HF_HUB_OFFLINE, value: "1"}
  {{- end }}
  {{- if $all.hub.tokenSecret.name }}
  - {name: HF_TOKEN, valueFrom: {secretKeyRef: {{ toJson $all.hub.tokenSecret }}}}
  {{- end }}
  {{- if $onGpus }}
  {{- range $name, $value := $values.gpu.nccl }}
  - {name: {{ $name }}, value: {{ ternary $value (int64 $value) (kindIs "string" $value) | quote }}}
  {{- end }}
  {{- end }}
  {{- with $values.extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
ports: {{- include "shoal.ports" (list . "containerPort") | nindent 2 }}
{{- /* /healthz answers from the start, and through a load of any length. */}}
startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}
{{- if eq .name "worker" }}
{{- /* It paces updates and evictions. Three passes outlast the moment before a new worker is given its models. */}}
readinessProbe: {httpGet: {path: /loadedz, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 2, successThreshold: 3}
{{- else }}
readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 2}
{{- end }}
{{- $resources := deepCopy $values.resources }}
{{- $security := deepCopy $all.securityContext }}
{{- if $onGpus }}
{{- $devices := merge (dict $values.gpu.resource $values.gpu.count) $values.gpu.rdma.resources }}
{{- $resources = mergeOverwrite $resources (dict "limits" $devices) }}
{{- if $values.gpu.rdma.ipcLock }}
{{- $added := append (dig "capabilities" "add" list $security) "IPC_LOCK" }}
{{- $security = mergeOverwrite $security (dict "capabilities" (dict "add" $added)) }}
{{- end }}
{{- end }}
resources: {{- toYaml $resources | nindent 2 }}
securityContext: {{- toYaml $security | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: config, mountPath: /etc/shoal/config, readOnly: true}
  - {name: key, mountPath: /etc/shoal/key, readOnly: true}
  - {name: cache, mountPath: /cache}
  {{- if eq .name "worker" }}
  - {name: shm, mountPath: /dev/shm}
  {{- end }}
  {{- if dig "kvDisk" "enabled" false $values }}
  - {name: kv, mountPath: /kv}
  {{- end }}
  {{- if $all.modelVolume }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
  {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{/* A daemon's volumes, but for its caches. */}}
{{- define "shoal.daemonVolumes" -}}
{{- $all := .root.Values -}}
- name: config
  configMap: {name: {{ include "shoal.partName" . }}}
- name: key
  secret:
    secretName: {{ default (printf "%s-key" (include "shoal.fullname" .root)) $all.clusterKeySecret.name | quote }}
    items: [{key: {{ quote $all.clusterKeySecret.key }}, path: cluster.key}]
    defaultMode: 288 # 0440
{{- with $all.modelVolume }}
- name: models {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (default (get $all .name) .values).extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes each volume's name, with its "size" and "storageClassName". */}}
{{- define "shoal.claimTemplates" -}}
volumeClaimTemplates:
  {{- range $name, $claim := . }}
  - metadata: {name: {{ $name }}}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: {{ quote $claim.size }}}}
      {{- with $claim.storageClassName }}
      storageClassName: {{ quote . }}
      {{- end }}
  {{- end }}
{{- end -}}
