{{/* Short enough to take a suffix, and then a StatefulSet's revision hash. */}}
{{- define "tilewire.name" -}}
{{- ternary .Release.Name (printf "%s-tilewire" .Release.Name) (contains "tilewire" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes the chart's context and a component. */}}
{{- define "tilewire.labels" -}}
{{- dict "app.kubernetes.io/name" "tilewire" "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson -}}
{{- end -}}

{{- define "tilewire.hasProxy" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{/* What the service's container and the proxy's have in common. */}}
{{- define "tilewire.container" -}}
ports:
  - {name: http, containerPort: 8000}
lifecycle:
  # The cluster keeps sending requests briefly after a pod starts terminating.
  preStop:
    exec: {command: [sleep, "5"]}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "tilewire.pod" -}}
# Kubernetes would otherwise set TILEWIRE_PORT to the address of a Service named tilewire.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add .Values.drainTimeoutSeconds 10 }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end -}}

{{- define "tilewire.haproxy" -}}
{{- $name := include "tilewire.name" . -}}
{{- $scaling := .Values.autoscaling -}}
{{- $withState := ternary 0 .Values.replicas $scaling.enabled | int -}}
{{- $rest := printf "%s-replicas.%s.svc.%s:8000 resolvers cluster resolve-prefer ipv4 init-addr none" $name .Release.Namespace .Values.proxy.clusterDomain -}}
{{ .Files.Get "files/haproxy.cfg" | splitList "# THE REPLICAS" | first | trim }}
{{- range ternary $scaling.maxReplicas .Values.replicas $scaling.enabled | int | until }}
    server replica-{{ . }} {{ $name }}-{{ . }}.{{ $rest }}
{{- end }}
{{ range until $withState }}
backend replica-{{ . }}
    server replica-{{ . }} {{ $name }}-{{ . }}.{{ $rest }}
{{- end }}

resolvers cluster
    parse-resolv-conf

global
    set-var proc.replicas_with_state int({{ $withState }})
{{ end -}}
