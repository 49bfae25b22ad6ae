{{/* Settings derived from the values. crates/cli/manifests derives the same ones, and a test compares the output. */}}

{{- define "nodegate.name" -}}
nodegate-{{ .Values.component }}
{{- end }}

{{- define "nodegate.labels" -}}
app.kubernetes.io/name: nodegate
app.kubernetes.io/component: {{ .Values.component }}
{{- end }}

{{/* The labels of every object. The user's cannot replace those that the DaemonSet selects its pods by. */}}
{{- define "nodegate.allLabels" -}}
{{ mergeOverwrite (.Values.commonLabels | default dict | deepCopy) (include "nodegate.labels" . | fromYaml) | toYaml }}
{{- end }}

{{- define "nodegate.globalMetadata" -}}
metadata:
  name: {{ include "nodegate.name" . }}
  labels: {{- include "nodegate.allLabels" . | nindent 4 }}
  {{- with .Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "nodegate.metadata" -}}
{{ include "nodegate.globalMetadata" . }}
  namespace: {{ quote .Release.Namespace }}
{{- end }}

{{- define "nodegate.image" -}}
{{- with .Values.image }}
  {{- if kindIs "string" . }}
    {{- . }}
  {{- else }}
    {{- /* A values file gives a tag of digits as a float. */}}
    {{- $tag := kindIs "string" (.tag | default "") | ternary .tag (int64 .tag) | default (.digest | empty | ternary $.Chart.AppVersion "") }}
    {{- .repository }}{{ with $tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The names of the pull Secrets, as a JSON list. */}}
{{- define "nodegate.pullSecrets" -}}
{{- $names := list }}
{{- range .Values.imagePullSecrets }}
  {{- if kindIs "string" . }}{{ $names = append $names . }}{{ else }}{{ $names = append $names .name }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* The SHA-256 of the daemon's files. It is empty if there are none. */}}
{{- define "nodegate.checksum" -}}
{{- with print (include "nodegate.config" .) (include "nodegate.kubeconfig" .) }}{{ sha256sum . }}{{ end }}
{{- end }}

{{/* Each content has a ConfigMap of its own, unless the proxy is to follow changes to its file. */}}
{{- define "nodegate.configMapName" -}}
{{- $flags := include "nodegate.flags" . | fromJson }}
{{- $reloads := and (hasKey $flags "reload-config") (has (get $flags "reload-config") (list "" "1" "t" "T" "true" "TRUE" "True")) }}
{{- include "nodegate.name" . }}{{ if not $reloads }}-{{ include "nodegate.checksum" . | trunc 10 }}{{ end }}
{{- end }}

{{/* A dead node uses up one of maxUnavailable for good, so each adds one. Where the cluster cannot be seen, as under
     `helm template`, one is allowed for. */}}
{{- define "nodegate.updateStrategy" -}}
{{- $given := .Values.updateStrategy | default dict }}
{{- if eq (get $given "type") "OnDelete" -}}
type: OnDelete
{{- else }}
  {{- $count := ($given.rollingUpdate).maxUnavailable }}
  {{- if not $count }}
    {{- $nodes := (lookup "v1" "Node" "" "").items }}
    {{- $count = empty $nodes | ternary 2 1 }}
    {{- range $nodes }}
      {{- range (.status).conditions }}
        {{- if and (eq .type "Ready") (eq .status "Unknown") }}{{ $count = add1 $count }}{{ end }}
      {{- end }}
    {{- end }}
  {{- end -}}
type: RollingUpdate
rollingUpdate: {maxUnavailable: {{ toJson $count }}, maxSurge: 0}
{{- end }}
{{- end }}

{{- define "nodegate.style" -}}
{{ .Values.style | default (eq .Values.component "proxy" | ternary "configmap" "in-cluster") }}
{{- end }}

{{- define "nodegate.kubeconfigPath" -}}
{{- $paths := dict "configmap" "/etc/nodegate/kubeconfig.conf" "static-pod" "/etc/kubernetes/nodegate/kubeconfig.conf" }}
{{- get $paths (include "nodegate.style" .) }}
{{- end }}

{{/* The distinct API servers, as a JSON list of objects with url, host, port and path. */}}
{{- define "nodegate.servers" -}}
{{- $servers := list }}
{{- range .Values.apiServers }}
  {{- $url := urlParse . }}
  {{- $port := regexFind ":[0-9]+$" $url.host | default ":443" }}
  {{- $host := trimSuffix $port $url.host }}
  {{- $path := regexReplaceAll "/+$" $url.path "" }}
  {{- $server := dict "url" (print "https://" $host $port $path) "host" (trimAll "[]" $host) "port" (trimPrefix ":" $port) "path" $path }}
  {{- $servers = append $servers $server }}
{{- end }}
{{- uniq $servers | toJson }}
{{- end }}

{{/* The daemon's flags, as a JSON mapping of names to their last values. */}}
{{- define "nodegate.flags" -}}
{{- $flags := dict }}
{{- range .Values.args }}
  {{- $parts := splitn "=" 2 . }}
  {{- $_ := set $flags (trimPrefix "--" $parts._0 | replace "_" "-") ($parts._1 | default "") }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* The proxy's configuration file, with clientConnection.kubeconfig replaced by the style's path. The text is
     edited in place if that gives the right result, so that comments are kept. */}}
{{- define "nodegate.config" -}}
{{- with .Values.config }}
  {{- $text := . }}
  {{- if kindIs "map" . }}
    {{- $header := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
    {{- $text = mergeOverwrite $header (deepCopy .) | toYaml | printf "%s\n" }}
  {{- end }}
  {{- $text = trimPrefix "\ufeff" $text | replace "\r\n" "\n" }}
  {{- $wanted := fromYaml $text }}
  {{- if or (ne (toString $wanted.kind) "KubeProxyConfiguration") (gt (regexFindAll "(?m)^kind:" $text 2 | len) 1) }}
    {{- fail (print "config must be one KubeProxyConfiguration and nothing else; `nodegate config check FILE` prints it so. " (get $wanted "Error")) }}
  {{- end }}
  {{- with ($wanted.clientConnection).kubeconfig }}
    {{- $path := include "nodegate.kubeconfigPath" $ }}
    {{- $_ := set $wanted.clientConnection "kubeconfig" $path }}
    {{- if ne . $path }}
      {{- $pattern := printf `(kubeconfig["']?\s*:\s*)["']?%s["']?` (regexQuoteMeta .) }}
      {{- $text = regexReplaceAll $pattern $text (print "${1}" (quote $path)) }}
    {{- end }}
  {{- end }}
  {{- deepEqual (fromYaml $text) $wanted | ternary $text (toYaml $wanted | printf "%s\n") }}
{{- end }}
{{- end }}

{{- define "nodegate.kubeconfig" -}}
{{- if eq (include "nodegate.style" .) "configmap" }}
{{- with $server := include "nodegate.servers" . | fromJsonArray | first -}}
apiVersion: v1
kind: Config
clusters:
- name: default
  cluster:
    server: {{ $server.url }}
    certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
users:
- name: default
  user:
    tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
contexts:
- name: default
  context:
    cluster: default
    user: default
current-context: default
{{ end }}
{{- end }}
{{- end }}

{{/* The probes' port as YAML, and their host if the daemon does not listen on the node's address. */}}
{{- define "nodegate.probeTarget" -}}
{{- $flags := include "nodegate.flags" . | fromJson }}
{{- $address := "" }}
{{- $port := "10256" }}
{{- if eq .Values.component "iam" }}
  {{- $port = get $flags "app-port" | default "8181" }}
{{- else if .Values.config }}
  {{- $address = (include "nodegate.config" . | fromYaml).healthzBindAddress | default "" }}
{{- else if get $flags "healthz-bind-address" }}
  {{- $address = get $flags "healthz-bind-address" }}
  {{- $port = get $flags "healthz-port" | default $port }}
{{- end }}
{{- if regexMatch `^(\[.*\]|[^:]*):[^:]+$` $address }}
  {{- $port = splitList ":" $address | last }}
  {{- $address = trimSuffix (print ":" $port) $address | trimAll "[]" }}
{{- end }}
{{- if or (lt (atoi $port) 1024) (gt (atoi $port) 65535) }}
  {{- fail (printf "the daemon cannot be probed on port %q; with NET_ADMIN alone it needs a number from 1024 to 65535" $port) }}
{{- end -}}
port: {{ atoi $port }}
{{- if not (regexMatch `^[0.:]*$|^\$\(` $address) }}
host: {{ quote $address }}
{{- end }}
{{- end }}

{{/* Not empty if no taint keeps the pods off a node. */}}
{{- define "nodegate.toleratesAll" -}}
{{- $effects := list }}
{{- range .Values.tolerations }}
  {{- if not (or .key (hasKey . "tolerationSeconds")) }}
    {{- $effects = append $effects (.effect | default "") }}
  {{- end }}
{{- end }}
{{- if or (not .Values.tolerations) (has "" $effects) (and (has "NoSchedule" $effects) (has "NoExecute" $effects)) }}true{{ end }}
{{- end }}
