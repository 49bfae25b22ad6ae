{{- /* Limits the agent's permission to patch Nodes to removing the startup taint from its own node. RBAC can only
       grant it for every field of every node. */}}
{{- with $key := .Values.startupTaint }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodegate.globalMetadata" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
  - name: iam-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:{{ include "nodegate.name" $ }}'
  validations:
  - expression: |-
      has(request.userInfo.extra) &&
      'authentication.kubernetes.io/node-name' in request.userInfo.extra &&
      request.userInfo.extra['authentication.kubernetes.io/node-name'] == [request.name]
    message: the IAM agent may change only the node that its pod's token names
    reason: Forbidden
  - expression: |-
      (has(object.spec.taints) ? object.spec.taints : []) ==
      (has(oldObject.spec.taints) ? oldObject.spec.taints : []).filter(taint, taint.key != '{{ $key }}')
    message: the IAM agent may only remove the taint {{ $key }}
    reason: Forbidden
  - expression: |-
      ['metadata', 'spec'].all(part, [dyn(oldObject), dyn(object)].all(node, node[part].all(field,
        field in ['managedFields', 'taints'] ||
        field in dyn(oldObject)[part] && field in dyn(object)[part] &&
        dyn(oldObject)[part][field] == dyn(object)[part][field])))
    message: the IAM agent may change nothing but taints
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodegate.globalMetadata" $ }}
spec:
  policyName: {{ include "nodegate.name" $ }}
  validationActions: [Deny]
{{- end }}
