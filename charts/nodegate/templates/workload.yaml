{{- include "nodegate.check" . }}
{{- $config := include "nodegate.config" . }}
{{- $kubeconfig := include "nodegate.kubeconfig" . }}
{{- $annotations := .Values.podAnnotations | default dict | deepCopy }}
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
{{- if or $config $kubeconfig }}
{{- $_ := set $annotations "checksum/config" (print $config $kubeconfig | sha256sum) }}
{{- $data := dict }}
{{- with $config }}{{ $_ := set $data "config.conf" . }}{{ end }}
{{- with $kubeconfig }}{{ $_ := set $data "kubeconfig.conf" . }}{{ end }}
apiVersion: v1
kind: ConfigMap
{{- /* `data` is not the last key, because Helm trims the end of a document and would cut the file's final newline. */}}
data: {{- toYaml $data | nindent 2 }}
{{ include "nodegate.metadata" . }}
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "nodegate.metadata" . }}
spec:
  selector:
    matchLabels: {{- include "nodegate.labels" . | nindent 6 }}
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {{- include "nodegate.podLabels" . | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec: {{- include "nodegate.podSpec" . | nindent 6 }}
{{- end }}
