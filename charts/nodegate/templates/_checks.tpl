{{/* Checks of the values that values.schema.json cannot express, or for which its error would be unclear. */}}

{{- define "nodegate.check" -}}
{{- $values := .Values }}
{{- $style := include "nodegate.style" . }}
{{- $isIAM := eq $values.component "iam" }}
{{- $isStatic := eq $style "static-pod" }}

{{- if not $values.image }}
  {{- fail "image is missing; push nodegate's image to a registry that the nodes can reach, and name it" }}
{{- end }}
{{- if and $isIAM $isStatic }}
  {{- fail "the style static-pod is for the proxy alone" }}
{{- end }}
{{- if and $isIAM $values.config }}
  {{- fail "config is the proxy's; give the IAM agent its flags in args" }}
{{- end }}
{{- if and (not $isIAM) $values.startupTaint }}
  {{- fail "startupTaint is the IAM agent's; set component to iam" }}
{{- end }}

{{- $where := "`kubectl get endpointslice kubernetes -n default` lists the servers' own addresses" }}
{{- if and (not $values.apiServers) (or (not $isIAM) (eq $style "configmap")) }}
  {{- fail (print "apiServers is missing, and the daemon could never start; " $where) }}
{{- end }}
{{- range include "nodegate.servers" . | fromJsonArray }}
  {{- $isFirst := and (eq .port "443") (regexMatch `^[0-9.]+\.1$|.:1$` .host) (not (regexMatch `^127\.|^::1$` .host)) }}
  {{- $isNamed := and (eq .port "443") (regexMatch `^kubernetes(\.default(\.svc(\..*)?)?)?\.?$` .host) }}
  {{- if and (or $isFirst $isNamed) (not $values.notClusterIP) }}
    {{- fail (printf "apiServers: %s looks like the kubernetes Service, which works only once a proxy runs; %s. If it is one of them, set notClusterIP" .url $where) }}
  {{- end }}
  {{- if gt (atoi .port) 65535 }}
    {{- fail (printf "apiServers: the port of %s is not from 1 to 65535" .url) }}
  {{- end }}
  {{- if and .path (eq $style "in-cluster") }}
    {{- fail (printf "apiServers: %s has a path, which the environment cannot hold; use the style configmap" .url) }}
  {{- end }}
{{- end }}

{{- $flags := include "nodegate.flags" . | fromJson }}
{{- range list "api-server" "api-token" "config" "kubeconfig" "master" "startup-taint" "state-dir" "agent-service-account" "iam-server-namespace" "iam-server-token-file" "namespace" }}
  {{- if hasKey $flags . }}
    {{- fail (printf "args: --%s follows from the other values; remove it" .) }}
  {{- end }}
{{- end }}

{{- $selector := $values.nodeSelector | default dict }}
{{- if ne (get $selector "kubernetes.io/os" | default "linux") "linux" }}
  {{- fail "nodeSelector: nodegate runs on Linux alone; leave kubernetes.io/os out" }}
{{- end }}
{{- $required := (($values.affinity).nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution }}
{{- if or (omit $selector "kubernetes.io/os") (not (include "nodegate.toleratesAll" .)) $required }}
  {{- if $isStatic }}
    {{- fail "nodeSelector, tolerations and affinity cannot place a static pod, which runs wherever its file is" }}
  {{- else if and $isIAM (not $values.allowUncoveredNodes) }}
    {{- fail "nodeSelector, tolerations or affinity keeps the IAM agent off some nodes, where every pod then gets the node's own role; leave it out, or set allowUncoveredNodes" }}
  {{- end }}
{{- end }}

{{- /* Beside the old daemon, the pods could never become ready. A selector or an affinity may keep the two apart. */}}
{{- if and .Release.IsInstall (not (or $isStatic (omit $selector "kubernetes.io/os") $required)) }}
  {{- range $oldName := ternary (list "kube2iam" "kiam-agent") (list "kube-proxy") $isIAM }}
    {{- if gt (int ((lookup "apps/v1" "DaemonSet" "kube-system" $oldName).status).desiredNumberScheduled) 0 }}
      {{- fail (printf "%s runs in this cluster, and Helm cannot replace it node by node. Run `nodegate install` first, and then `nodegate to-helm`, which prints the values for this command" $oldName) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $isStatic }}
  {{- $references := `"(configMap|secret|projected|persistentVolumeClaim|configMapKeyRef|secretKeyRef)":\{` }}
  {{- if or $values.imagePullSecrets $values.envFrom (list $values.env $values.volumes | toJson | regexMatch $references) }}
    {{- fail "a static pod cannot use a Secret or ConfigMap; put what it needs on the node, or choose another style" }}
  {{- end }}
  {{- /* `lookup` finds nothing under `helm template`, so a result means that the chart is being installed. */}}
  {{- if lookup "v1" "Namespace" "" "kube-system" }}
    {{- fail "a static pod is a file for the kubelet, and cannot be installed; print it with `helm template`" }}
  {{- end }}
{{- end }}
{{- end }}
