{{- /* With --reuse-values, the value may be missing. */}}
{{- if (.Values.dashboard).enabled }}
{{- if ne .Values.component "proxy" }}
  {{- fail "dashboard: only the proxy has one; turn dashboard.enabled off in this release" }}
{{- end }}
{{- /* RELEASE stands inside JSON strings, so its quotes are escaped. See prometheusrule.yaml for its purpose. */}}
{{- $release := printf `job=\"%s\", namespace=\"%s\"` (include "nodegate.name" .) .Release.Namespace }}
{{- $metadata := (include "nodegate.monitoringMetadata" (list . "dashboard") | fromYaml).metadata }}
{{- $_ := set $metadata "name" (print $metadata.name "-dashboard") }}
apiVersion: v1
kind: ConfigMap
metadata: {{- toYaml $metadata | nindent 2 }}
data:
  nodegate-services.json: | {{- .Files.Get "dashboards/services.json" | replace "RELEASE" $release | nindent 4 }}
{{- end }}
