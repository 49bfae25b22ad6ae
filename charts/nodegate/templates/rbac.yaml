{{- if ne (include "nodegate.style" .) "static-pod" }}
{{- $isIAM := eq .Values.component "iam" }}
apiVersion: v1
kind: ServiceAccount
{{ include "nodegate.metadata" . }}
{{- if $isIAM }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodegate.globalMetadata" . }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [serviceaccounts], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [list, watch]}
{{- if .Values.startupTaint }}
- {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
{{- end }}
{{- if (.Values.iamServer).enabled }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [nodegate-iam-server], verbs: [list, watch]}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodegate.globalMetadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ ternary (include "nodegate.name" .) "system:node-proxier" $isIAM }}
subjects:
- kind: ServiceAccount
  name: {{ include "nodegate.name" . }}
  namespace: {{ quote .Release.Namespace }}
{{- end }}
