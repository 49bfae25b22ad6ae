{{- /* With --reuse-values, the value may be missing. */}}
{{- if (.Values.iamServer).enabled }}
{{- include "nodegate.checkServer" . }}
{{- $flags := include "nodegate.flags" . | fromJson }}
{{- $port := get $flags "status-port" | default "8183" | atoi }}
{{- $roleKey := get $flags "iam-role-key" | default "iam.amazonaws.com/role" }}
{{- $idKey := get $flags "iam-external-id" | default "iam.amazonaws.com/external-id" }}
{{- $hasFiles := eq (include "nodegate.style" .) "configmap" }}
apiVersion: v1
kind: ServiceAccount
{{ include "nodegate.serverMetadata" . }}
  namespace: {{ quote .Release.Namespace }}
---
{{- /* A write to an object's status can change its annotations and labels too. Every worker may make such writes: its
       kubelet to its pods, and its network plugin to nodes. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodegate.serverMetadata" . }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status, nodes/status]}
  validations:
  - expression: |-
      request.resource.resource != 'pods' || {{ list $roleKey $idKey "iam.amazonaws.com/session-name" | toJson }}.all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
    message: a write to a pod's status may not change the annotations that decide its AWS role
    reason: Forbidden
  - expression: |-
      request.resource.resource != 'nodes' || {{ include "nodegate.trustedLabels" . }}.all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key])
    message: a write to a node's status may not change the labels that place credentials servers
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodegate.serverMetadata" . }}
spec:
  policyName: nodegate-iam-server
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodegate.serverMetadata" . }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [serviceaccounts], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [nodegate-iam-server], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodegate.serverMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodegate-iam-server}
subjects:
- {kind: ServiceAccount, name: nodegate-iam-server, namespace: {{ quote .Release.Namespace }}}
---
{{- /* It starts empty, and the servers write their addresses and certificates to it. */}}
apiVersion: v1
kind: ConfigMap
{{ include "nodegate.serverMetadata" . }}
  namespace: {{ quote .Release.Namespace }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "nodegate.serverMetadata" . }}
  namespace: {{ quote .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: nodegate, app.kubernetes.io/component: iam-server}
  revisionHistoryLimit: 5
  minReadySeconds: {{ kindIs "invalid" .Values.minReadySeconds | ternary 5 .Values.minReadySeconds | int }}
  template:
    metadata:
      labels: {{- include "nodegate.serverLabels" . | nindent 8 }}
      {{- with .Values.commonAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: nodegate-iam-server
      hostNetwork: true
      enableServiceLinks: false
      {{- with kindIs "string" .Values.priorityClassName | ternary .Values.priorityClassName "system-node-critical" }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{- set (include "nodegate.serverNodes" . | fromJson) "kubernetes.io/os" "linux" | toYaml | nindent 8 }}
      tolerations: [{operator: Exists}]
      {{- with include "nodegate.pullSecrets" . | fromJsonArray }}
      imagePullSecrets:
      {{- range . }}
      - name: {{ quote . }}
      {{- end }}
      {{- end }}
      containers:
      - name: iam-server
        image: {{ include "nodegate.image" . | quote }}
        imagePullPolicy: {{ .Values.imagePullPolicy }}
        command: [/usr/local/bin/nodegate]
        args: {{- include "nodegate.serverArgs" . | nindent 8 }}
        env: {{- include "nodegate.env" . | nindent 8 }}
        {{- with .Values.envFrom }}
        envFrom: {{- toYaml . | nindent 8 }}
        {{- end }}
        resources: {requests: {cpu: 50m, memory: 128Mi}}
        readinessProbe: {httpGet: {port: {{ $port }}, path: /readyz}, periodSeconds: 2, timeoutSeconds: 5}
        livenessProbe: {tcpSocket: {port: {{ $port }}}, timeoutSeconds: 5, failureThreshold: 6}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: nodegate-state, mountPath: /var/lib/nodegate/iam}
        {{- if $hasFiles }}
        - {name: nodegate-config, mountPath: /etc/nodegate, readOnly: true}
        {{- end }}
        {{- with .Values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
      - {name: nodegate-state, emptyDir: {}}
      {{- if $hasFiles }}
      - {name: nodegate-config, configMap: {name: {{ include "nodegate.configMapName" . }}}}
      {{- end }}
      {{- with .Values.volumes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- else }}
  {{- if (.Values.iamServer).nodeSelector }}
    {{- fail "iamServer.nodeSelector places no server; set iamServer.enabled too, or remove it" }}
  {{- end }}
  {{- range include "nodegate.serverOnlyFlags" . | splitList " " }}
    {{- if hasKey (include "nodegate.flags" $ | fromJson) . }}
      {{- fail (printf "args: --%s is a flag of the credentials servers; remove it, or set iamServer.enabled" .) }}
    {{- end }}
  {{- end }}
{{- end }}
