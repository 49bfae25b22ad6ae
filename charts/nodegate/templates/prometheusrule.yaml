{{- /* With --reuse-values, the value may be missing. */}}
{{- if (.Values.alerts).enabled }}
{{- /* The rules are files, so that Helm leaves Prometheus's own templates alone. RELEASE in them becomes the labels of
       this release's targets, because kube-proxy, kube2iam and the other daemon have series of the same names. */}}
{{- $release := printf "job=%q, namespace=%q" (include "nodegate.name" .) .Release.Namespace }}
{{- $rules := printf "alerts/%s.yaml" .Values.component | .Files.Get | replace "RELEASE" $release | fromYamlArray }}
{{- $page := "docs/guides/alerts.md" }}
{{- with .Values.alerts.runbookBaseURL }}
  {{- $page = print (trimSuffix "/" .) "/" $page }}
{{- end }}
{{- range $rules }}
  {{- $_ := set .annotations "runbook_url" (print $page "#" (lower .alert)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "nodegate.monitoringMetadata" (list . "alerts") }}
spec:
  groups:
  - name: {{ include "nodegate.name" . }}
    rules: {{- toYaml $rules | nindent 4 }}
{{- end }}
