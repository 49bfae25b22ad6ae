# The IAM agent's alerts. templates/prometheusrule.yaml completes them, and each has a section in docs/guides/alerts.md.

- alert: NodegateIAMAbsent
  expr: absent(up{RELEASE})
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: Prometheus has no target for the IAM agent, so its other alerts cannot fire.

- alert: NodegateIAMDown
  expr: up{RELEASE} == 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: The IAM agent on {{ $labels.node }} does not answer scrapes.

- alert: NodegateIAMDataStale
  expr: nodegate_api_data_age_seconds{RELEASE} > 30
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: The IAM agent on {{ $labels.node }} cannot follow changes in the cluster.

# AccessDenied and ServerDenied concern one role. They are counted as a refusal when a pod asks for that role.
- alert: NodegateIAMSTSFailing
  expr: |-
    sum without (code, role_arn) (
      rate(kube2iam_iam_request_duration_seconds_count{RELEASE, code!~"Success|AccessDenied(Exception)?|ServerDenied"}[5m])
    ) > 0
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: Calls to STS keep failing on {{ $labels.node }}.

# SDKs and monitoring agents meet NoRole and HiddenPath routinely, and carry on.
- alert: NodegateIAMRequestsRefused
  expr: rate(nodegate_iam_denials_total{RELEASE, reason!~"NoRole|HiddenPath"}[5m]) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The IAM agent on {{ $labels.node }} keeps refusing requests with {{ $labels.reason }}.

- alert: NodegateIAMMetadataUnreachable
  expr: kube2iam_healthcheck_status{RELEASE} == 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: The IAM agent on {{ $labels.node }} cannot reach the metadata service.

- alert: NodegateIAMFrequentRepairs
  expr: increase(nodegate_iam_redirect_repairs_total{RELEASE}[10m]) > 3
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Another program keeps changing the IAM agent's redirect on {{ $labels.node }}.
