{{/* The pod spec, shared by the DaemonSet and the static pod. */}}

{{- define "nodegate.podLabels" -}}
{{ mergeOverwrite (.Values.commonLabels | default dict | deepCopy) (.Values.podLabels | default dict) (include "nodegate.labels" . | fromYaml) | toYaml }}
{{- end }}

{{- define "nodegate.tolerations" -}}
{{- $tolerations := .Values.tolerations | default (list (dict "operator" "Exists")) }}
{{- if not (include "nodegate.toleratesAll" .) }}
  {{- /* The first two taints are removed by pods that may need a Service, so the daemon must tolerate them. */}}
  {{- range compact (list "node.kubernetes.io/not-ready" "node.cloudprovider.kubernetes.io/uninitialized" .Values.startupTaint) }}
    {{- $needed := dict "key" . "operator" "Exists" }}
    {{- if not (has $needed $.Values.tolerations) }}
      {{- $tolerations = append $tolerations $needed }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $tolerations }}
{{- end }}

{{/* Not empty if the installed agent does not require IMDSv2 tokens. An upgrade keeps it so, because pods that send
     no token would otherwise fail long after the rollout. */}}
{{- define "nodegate.runsWithoutTokens" -}}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace (include "nodegate.name" .) }}
  {{- if not (contains "--require-imdsv2=new-pods" (toJson .spec.template.spec.containers)) }}true{{ end }}
{{- end }}
{{- end }}

{{/* The flags with which a daemon reaches the API, as a JSON list. */}}
{{- define "nodegate.identityArgs" -}}
{{- $args := list }}
{{- with include "nodegate.kubeconfigPath" . }}
  {{- $args = append $args (print "--kubeconfig=" .) }}
{{- end }}
{{- range $index, $server := include "nodegate.servers" . | fromJsonArray }}
  {{- if or $index (ne (include "nodegate.style" $) "configmap") }}
    {{- $args = append $args (print "--api-server=" $server.url) }}
  {{- end }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{/* The default flags that the user has not replaced, and then the user's, as a JSON list. */}}
{{- define "nodegate.givenArgs" -}}
{{- $args := list }}
{{- $flags := include "nodegate.flags" . | fromJson }}
{{- $defaults := dict "proxy" (list "hostname-override=$(NODE_NAME)") "iam" (list "node=$(NODE_NAME)" "host-ip=$(HOST_IPS)" "iptables") }}
{{- if and (eq .Values.component "iam") (not (include "nodegate.runsWithoutTokens" .)) }}
  {{- $_ := set $defaults "iam" (append $defaults.iam "require-imdsv2=new-pods") }}
{{- end }}
{{- range get $defaults .Values.component }}
  {{- if not (hasKey $flags (splitList "=" . | first)) }}
    {{- $args = append $args (print "--" .) }}
  {{- end }}
{{- end }}
{{- concat $args (.Values.args | default list) | toJson }}
{{- end }}

{{- define "nodegate.args" -}}
{{- $args := list .Values.component }}
{{- if .Values.config }}
  {{- $args = append $args "--config=/etc/nodegate/config.conf" }}
{{- end }}
{{- $args = concat $args (include "nodegate.identityArgs" . | fromJsonArray) }}
{{- with .Values.startupTaint }}
  {{- $args = append $args (print "--startup-taint=" .) }}
{{- end }}
{{- $serverOnly := list }}
{{- if (.Values.iamServer).enabled }}
  {{- $args = append $args (print "--iam-server-namespace=" .Release.Namespace) }}
  {{- $serverOnly = include "nodegate.serverOnlyFlags" . | splitList " " }}
{{- end }}
{{- range include "nodegate.givenArgs" . | fromJsonArray }}
  {{- if not (has (splitList "=" . | first | trimPrefix "--") $serverOnly) }}{{ $args = append $args . }}{{ end }}
{{- end }}
{{- toYaml $args }}
{{- end }}

{{- define "nodegate.ownEnv" -}}
- {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
- {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
{{- if eq .Values.component "iam" }}
- {name: HOST_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
{{- end }}
{{- if and .Values.apiServers (eq (include "nodegate.style" .) "in-cluster") }}
{{- $server := include "nodegate.servers" . | fromJsonArray | first }}
- {name: KUBERNETES_SERVICE_HOST, value: {{ quote $server.host }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ quote $server.port }}}
{{- end }}
{{- end }}

{{/* The chart's environment variables, then the user's. A repeated name keeps its first position and its last value. */}}
{{- define "nodegate.env" -}}
{{- $names := list }}
{{- $variables := dict }}
{{- range concat (include "nodegate.ownEnv" . | fromYamlArray) (.Values.env | default list) }}
  {{- $names = append $names .name }}
  {{- $_ := set $variables .name . }}
{{- end }}
{{- $env := list }}
{{- range uniq $names }}
  {{- $env = append $env (get $variables .) }}
{{- end }}
{{- toYaml $env }}
{{- end }}

{{/* The fields that the daemon's container and the init container share. */}}
{{- define "nodegate.container" -}}
image: {{ include "nodegate.image" . | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [/usr/local/bin/nodegate]
env: {{- include "nodegate.env" . | nindent 0 }}
{{- with .Values.envFrom }}
envFrom: {{- toYaml . | nindent 0 }}
{{- end }}
{{- $requests := dict "cpu" (eq .Values.component "proxy" | ternary "50m" "10m") "memory" "32Mi" }}
resources: {{- .Values.resources | default (dict "requests" $requests) | toYaml | nindent 2 }}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: [NET_ADMIN]}
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  seLinuxOptions: {type: spc_t, level: s0}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "nodegate.podSpec" -}}
{{- $style := include "nodegate.style" . }}
{{- $isStatic := eq $style "static-pod" }}
{{- $isProxy := eq .Values.component "proxy" }}
{{- /* With --reuse-values, the value may be missing. */}}
{{- $guardsBoot := and (not $isProxy) (ne (toString .Values.bootGuard) "false") }}
{{- $addsLock := $isProxy }}
{{- range .Values.volumeMounts }}
  {{- $addsLock = and $addsLock (ne (toString .mountPath) "/run/xtables.lock") }}
{{- end }}
{{- $hasFiles := or .Values.config (eq $style "configmap") }}
{{- $state := ternary "/var/lib/nodegate" "/var/lib/nodegate/iam" $isProxy }}
{{- $target := include "nodegate.probeTarget" . -}}
hostNetwork: true
enableServiceLinks: false
{{- $priorityClass := kindIs "string" .Values.priorityClassName | ternary .Values.priorityClassName "system-node-critical" }}
{{- with $priorityClass }}
priorityClassName: {{ quote . }}
{{- end }}
{{- if $isStatic }}
{{- if eq $priorityClass "system-node-critical" }}
priority: 2000001000
{{- end }}
{{- else }}
serviceAccountName: {{ include "nodegate.name" . }}
nodeSelector: {{- set (.Values.nodeSelector | default dict | deepCopy) "kubernetes.io/os" "linux" | toYaml | nindent 2 }}
{{- end }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
tolerations: {{- include "nodegate.tolerations" . | nindent 0 }}
{{- with include "nodegate.pullSecrets" . | fromJsonArray }}
imagePullSecrets:
{{- range . }}
- name: {{ quote . }}
{{- end }}
{{- end }}
{{- if $guardsBoot }}
initContainers:
- name: nodegate-boot-guard
  {{- include "nodegate.container" . | nindent 2 }}
  {{- $own := list "--guard-boot" "--boot-report=/dev/termination-log" }}
  args: {{- concat (include "nodegate.args" . | fromYamlArray) $own | toYaml | nindent 2 }}
  volumeMounts: [{name: nodegate-boot-guard, mountPath: /host/etc}]
{{- end }}
containers:
- name: {{ .Values.component }}
  {{- include "nodegate.container" . | nindent 2 }}
  args: {{- include "nodegate.args" . | nindent 2 }}
  readinessProbe:
    httpGet: {{- nindent 6 $target }}
      path: /readyz
    periodSeconds: 2
    timeoutSeconds: 5
    failureThreshold: 3
  livenessProbe:
    {{- if $isProxy }}
    httpGet: {{- nindent 6 $target }}
      path: /livez
    {{- else }}
    tcpSocket: {{- nindent 6 $target }}
    {{- end }}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
  volumeMounts:
  - {name: nodegate-state, mountPath: {{ $state }}}
  {{- if $isProxy }}
  - {name: nodegate-sysctls, mountPath: /host/proc/sys/net}
  {{- end }}
  {{- if $addsLock }}
  - {name: nodegate-xtables-lock, mountPath: /run/xtables.lock}
  {{- end }}
  {{- if $isStatic }}
  - {name: nodegate-identity, mountPath: /etc/kubernetes/nodegate, readOnly: true}
  {{- end }}
  {{- if (.Values.iamServer).enabled }}
  - {name: nodegate-server-token, mountPath: /var/run/secrets/nodegate/iam-server, readOnly: true}
  {{- end }}
  {{- if $hasFiles }}
  - {name: nodegate-config, mountPath: /etc/nodegate, readOnly: true}
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumes:
- {name: nodegate-state, hostPath: {path: {{ $state }}, type: DirectoryOrCreate}}
{{- if $isProxy }}
- {name: nodegate-sysctls, hostPath: {path: /proc/sys/net, type: Directory}}
{{- end }}
{{- if $addsLock }}
- {name: nodegate-xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
{{- end }}
{{- if $isStatic }}
- {name: nodegate-identity, hostPath: {path: /etc/kubernetes/nodegate, type: Directory}}
{{- end }}
{{- if (.Values.iamServer).enabled }}
- name: nodegate-server-token
  projected:
    sources: [{serviceAccountToken: {audience: nodegate-iam-server, expirationSeconds: 86400, path: token}}]
{{- end }}
{{- if and $hasFiles $isStatic }}
- name: nodegate-config
  downwardAPI:
    items: [{path: config.conf, fieldRef: {fieldPath: "metadata.annotations['nodegate/config']"}}]
{{- else if $hasFiles }}
- {name: nodegate-config, configMap: {name: {{ include "nodegate.configMapName" . }}}}
{{- end }}
{{- with .Values.volumes }}
{{- toYaml . | nindent 0 }}
{{- end }}
{{- if $guardsBoot }}
- {name: nodegate-boot-guard, hostPath: {path: /etc, type: Directory}}
{{- end }}
{{- end }}
