{{/* Helpers for the PodMonitor, the PrometheusRule and the dashboard. */}}

{{/* Takes a list of the root context and the name of a value, whose labels are added to the usual metadata. */}}
{{- define "nodegate.monitoringMetadata" -}}
{{- $root := first . }}
{{- if eq (include "nodegate.style" $root) "static-pod" }}
  {{- fail (printf "%s: the style static-pod prints a file for the kubelet, which can hold no other object; turn %[1]s.enabled off, or choose another style" (last .)) }}
{{- end }}
{{- $metadata := (include "nodegate.metadata" $root | fromYaml).metadata }}
{{- $chosen := (get $root.Values (last .)).labels | default dict }}
{{- $own := include "nodegate.labels" $root | fromYaml }}
{{- $_ := set $metadata "labels" (mergeOverwrite $metadata.labels ($root.Values.commonLabels | default dict) $chosen $own) }}
{{- with merge dict ($metadata.annotations | default dict) ($root.Values.commonAnnotations | default dict) }}
  {{- $_ := set $metadata "annotations" . }}
{{- end }}
{{- dict "metadata" $metadata | toYaml }}
{{- end }}

{{/* The port of /metrics. Fails if Prometheus could not reach it. */}}
{{- define "nodegate.scrapePort" -}}
{{- $flags := include "nodegate.flags" . | fromJson }}
{{- $port := "" }}
{{- if eq .Values.component "iam" }}
  {{- /* The default does not follow --app-port. */}}
  {{- $port = get $flags "metrics-port" | default "8181" }}
{{- else }}
  {{- $address := get $flags "metrics-bind-address" }}
  {{- $port = get $flags "metrics-port" | default "10249" }}
  {{- $fix := "add --metrics-bind-address=0.0.0.0:10249 to args" }}
  {{- if .Values.config }}
    {{- $address = (include "nodegate.config" . | fromYaml).metricsBindAddress | default "" | toString }}
    {{- $port = "10249" }}
    {{- $fix = "set metricsBindAddress to 0.0.0.0:10249 in config (the flag is ignored when there is a config)" }}
  {{- end }}
  {{- if regexMatch `^(\[.*\]|[^:]*):[^:]+$` $address }}
    {{- $port = splitList ":" $address | last }}
    {{- $address = trimSuffix (print ":" $port) $address | trimAll "[]" | default "0.0.0.0" }}
  {{- end }}
  {{- if regexMatch `(?i)^((::ffff:)?127\..*|[0:]*:0*1|localhost|)$` $address }}
    {{- fail (printf "podMonitor: the proxy serves its metrics on loopback only, where Prometheus cannot scrape them; %s. Anyone who can reach a node can then read /metrics, /configz and the names of the Services that it uses" $fix) }}
  {{- end }}
{{- end }}
{{- if or (lt (atoi $port) 1024) (gt (atoi $port) 65535) }}
  {{- fail (printf "podMonitor: metrics cannot be scraped on port %q; write the port as a number from 1024 to 65535" $port) }}
{{- end }}
{{- atoi $port }}
{{- end }}
