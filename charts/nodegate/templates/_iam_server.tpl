{{/* The credentials servers. They get each of the agent's flags that they know, so both decide a pod's role alike. */}}

{{- define "nodegate.serverOnlyFlags" -}}
key-rotation listen-port status-port sts-rate
{{- end }}

{{- define "nodegate.sharedFlags" -}}
api-discovery auto-discover-base-arn auto-discover-default-role base-role-arn cluster-arn cluster-name default-role
external-id-prefix host-ip hub-role iam-external-id iam-role-error-ttl iam-role-key iam-role-session-name
iam-role-session-ttl insecure log-format log-level max-staleness metadata-addr namespace-key
namespace-restriction-format namespace-restrictions node pod-roles service-account-roles session-tags source-identity
verbose
{{- end }}

{{- define "nodegate.serverArgs" -}}
{{- $known := print (include "nodegate.sharedFlags" .) " " (include "nodegate.serverOnlyFlags" .) | replace "\n" " " | splitList " " }}
{{- $args := concat (list "iam-server" (print "--namespace=" .Release.Namespace)) (include "nodegate.identityArgs" . | fromJsonArray) }}
{{- range include "nodegate.givenArgs" . | fromJsonArray }}
  {{- if has (splitList "=" . | first | trimPrefix "--") $known }}{{ $args = append $args . }}{{ end }}
{{- end }}
{{- toYaml $args }}
{{- end }}

{{- define "nodegate.serverLabels" -}}
{{ set (include "nodegate.allLabels" . | fromYaml) "app.kubernetes.io/component" "iam-server" | toYaml }}
{{- end }}

{{- define "nodegate.serverMetadata" -}}
metadata:
  name: nodegate-iam-server
  labels: {{- include "nodegate.serverLabels" . | nindent 4 }}
  {{- with .Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "nodegate.serverNodes" -}}
{{ .Values.iamServer.nodeSelector | default (dict "node-role.kubernetes.io/control-plane" "") | toJson }}
{{- end }}

{{/* The keys among the servers' labels that the admission plugin NodeRestriction keeps a kubelet from setting. */}}
{{- define "nodegate.trustedLabels" -}}
{{- $keys := list }}
{{- range $key, $_ := include "nodegate.serverNodes" . | fromJson }}
  {{- $isKubelets := regexMatch `(^|\.)(kubelet|node|topology|beta)\.kubernetes\.io/|^kubernetes\.io/(hostname|arch|os)$` $key }}
  {{- if and (regexMatch `(^|\.)(kubernetes|k8s)\.io/` $key) (not $isKubelets) }}{{ $keys = append $keys $key }}{{ end }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{- define "nodegate.checkServer" -}}
{{- if ne .Values.component "iam" }}
  {{- fail "iamServer is the IAM agent's; set component to iam" }}
{{- end }}
{{- if not (include "nodegate.trustedLabels" . | fromJsonArray) }}
  {{- fail "iamServer.nodeSelector: a worker can give itself those labels, and would then run a server. Label the trusted nodes node-restriction.kubernetes.io/iam-server=true, and select that" }}
{{- end }}
{{- range .Values.env }}
  {{- if has .name (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" "AWS_SHARED_CREDENTIALS_FILE") }}
    {{- fail (printf "env: %s would put the servers' AWS keys on every worker; remove it, and give the servers' nodes an instance profile" .name) }}
  {{- end }}
{{- end }}
{{- range .Values.volumeMounts }}
  {{- if has ".aws" (splitList "/" (toString .mountPath)) }}
    {{- fail (printf "volumeMounts: %q would put the servers' AWS keys on every worker; remove it, and give the servers' nodes an instance profile" .mountPath) }}
  {{- end }}
{{- end }}
{{- range .Values.envFrom }}
  {{- with .secretRef }}
    {{- fail (printf "envFrom would put the Secret %q on every worker, with any AWS keys in it; remove it, and list the other variables that you need in env" .name) }}
  {{- end }}
{{- end }}
{{- $flags := include "nodegate.flags" . | fromJson }}
{{- if and (hasKey $flags "auto-discover-default-role") (not (regexMatch `^(0|f|F|false|False|FALSE)$` (get $flags "auto-discover-default-role"))) }}
  {{- fail "args: --auto-discover-default-role cannot go with iamServer, since it would hand out the servers' own role; name one with --default-role" }}
{{- end }}
{{- range list "iam-role-key" "iam-external-id" "status-port" }}
  {{- if contains "$(" (get $flags .) }}
    {{- fail (printf "args: the servers' objects cannot follow --%s into a variable; write its value" .) }}
  {{- end }}
{{- end }}
{{- $agentPorts := list (get $flags "app-port" | default "8181") (get $flags "metrics-port") }}
{{- range $port := list (get $flags "listen-port" | default "8182") (get $flags "status-port" | default "8183") }}
  {{- if or (has $port $agentPorts) (and (regexMatch `^\d+$` $port) (lt (atoi $port) 1024)) }}
    {{- fail (printf "args: a server cannot listen on port %s; use one from 1024 up that the agent does not use" $port) }}
  {{- end }}
{{- end }}
{{- end }}
