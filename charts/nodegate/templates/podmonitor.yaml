{{- /* With --reuse-values, the value may be missing. */}}
{{- if (.Values.podMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "nodegate.monitoringMetadata" (list . "podMonitor") }}
{{- $port := include "nodegate.scrapePort" . }}
spec:
  selector:
    matchLabels: {{- include "nodegate.labels" . | nindent 6 }}
  podMetricsEndpoints:
  {{- /* `port` and `portNumber` match only declared ports, and the pod declares none. Without them, Prometheus finds one
         target with no port for each container, init containers included. */}}
  - path: /metrics
    {{- with .Values.podMonitor.interval }}
    interval: {{ quote . }}
    {{- end }}
    relabelings:
    - action: keep
      sourceLabels: [__meta_kubernetes_pod_container_name]
      regex: {{ .Values.component }}
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_ip]
      regex: '([^:]+)'
      targetLabel: __address__
      replacement: '$1:{{ $port }}'
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_ip]
      regex: '(.*:.*)'
      targetLabel: __address__
      replacement: '[$1]:{{ $port }}'
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: node
    - action: replace
      targetLabel: job
      replacement: {{ include "nodegate.name" . }}
{{- end }}
