{{- if ne (include "nodegate.style" .) "static-pod" }}
{{- $stem := include "nodegate.name" . }}
{{- $current := include "nodegate.configMapName" . }}
{{- $maps := dict }}
{{- if include "nodegate.checksum" . }}
  {{- $data := dict }}
  {{- with include "nodegate.config" . }}{{ $_ := set $data "config.conf" . }}{{ end }}
  {{- with include "nodegate.kubeconfig" . }}{{ $_ := set $data "kubeconfig.conf" . }}{{ end }}
  {{- $_ := set $maps $current $data }}
{{- end }}
{{- /* Helm deletes what a release no longer renders, also in a rollback. So a ConfigMap is marked to be kept while a
       revision in the DaemonSet's history mounts it. Then it loses the mark, and the upgrade after that deletes it. */}}
{{- $existing := (lookup "v1" "ConfigMap" .Release.Namespace "").items }}
{{- $kept := empty $existing | ternary list (list $current) }}
{{- range (lookup "apps/v1" "ControllerRevision" .Release.Namespace "").items }}
  {{- if hasPrefix (print $stem "-") .metadata.name }}
    {{- range ((((.data).spec).template).spec).volumes }}
      {{- if eq .name "nodegate-config" }}{{ $kept = append $kept (.configMap).name }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $existing }}
  {{- $marks := .metadata.annotations | default dict }}
  {{- $isOurs := and (regexMatch (printf "^%s(-[0-9a-f]{10})?$" $stem) .metadata.name) (eq (get $marks "meta.helm.sh/release-name") $.Release.Name) }}
  {{- if and $isOurs (not (hasKey $maps .metadata.name)) (or (has .metadata.name $kept) (hasKey $marks "helm.sh/resource-policy")) }}
    {{- $_ := set $maps .metadata.name .data }}
  {{- end }}
{{- end }}
{{- range $name, $data := $maps }}
{{- $annotations := $.Values.commonAnnotations | default dict | deepCopy }}
{{- if has $name $kept }}{{ $_ := set $annotations "helm.sh/resource-policy" "keep" }}{{ end }}
---
apiVersion: v1
kind: ConfigMap
{{- if ne $name $stem }}
immutable: true
{{- /* A GitOps tool would delete an earlier revision's ConfigMap at once, while pods still need it. */}}
{{- $_ := merge $annotations (dict "argocd.argoproj.io/sync-options" "PruneLast=true" "kustomize.toolkit.fluxcd.io/prune" "disabled") }}
{{- end }}
{{- /* `data` is not the last key, because Helm trims the end of a document and would cut the file's final newline. */}}
data: {{- toYaml $data | nindent 2 }}
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "nodegate.allLabels" $ | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
---
{{- /* The daemon's rules stay on the nodes when the release is removed, and so does this. It tells `nodegate doctor` of
       them, and gives `nodegate uninstall` the image to remove them with. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $stem }}-release-{{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- set (include "nodegate.allLabels" . | fromYaml) "nodegate/leftovers" .Values.component | toYaml | nindent 4 }}
  annotations: {{- set (.Values.commonAnnotations | default dict | deepCopy) "helm.sh/resource-policy" "keep" | toYaml | nindent 4 }}
data:
  image: {{ include "nodegate.image" . | quote }}
  imagePullSecrets: {{ include "nodegate.pullSecrets" . | fromJsonArray | join " " | quote }}
{{- end }}
