{{- include "nodegate.check" . }}
{{- $config := include "nodegate.config" . }}
{{- $annotations := mergeOverwrite (.Values.commonAnnotations | default dict | deepCopy) (.Values.podAnnotations | default dict) }}
{{- if eq .Values.component "iam" }}{{ $_ := set $annotations "nodegate/restricts-by-default" "true" }}{{ end }}
{{- if eq (include "nodegate.style" .) "static-pod" }}
{{- with $config }}{{ $_ := set $annotations "nodegate/config" . }}{{ end }}
# Each node needs a kubeconfig for the user system:kube-proxy, and never the kubelet's, at
# /etc/kubernetes/nodegate/kubeconfig.conf. Issue one on a control-plane machine:
#
#     (umask 077; kubeadm kubeconfig user --client-name=system:kube-proxy >kubeconfig.conf)
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "nodegate.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "nodegate.podLabels" . | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec: {{- include "nodegate.podSpec" . | nindent 2 }}
{{- else }}
{{- with include "nodegate.checksum" . }}{{ $_ := set $annotations "checksum/config" . }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "nodegate.metadata" . }}
spec:
  selector:
    matchLabels: {{- include "nodegate.labels" . | nindent 6 }}
  revisionHistoryLimit: 5
  minReadySeconds: {{ kindIs "invalid" .Values.minReadySeconds | ternary 5 .Values.minReadySeconds | int }}
  updateStrategy: {{- include "nodegate.updateStrategy" . | nindent 4 }}
  template:
    metadata:
      labels: {{- include "nodegate.podLabels" . | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec: {{- include "nodegate.podSpec" . | nindent 6 }}
{{- end }}
