# The proxy's alerts. templates/prometheusrule.yaml completes them, and each has a section in docs/guides/alerts.md.

- alert: NodegateProxyAbsent
  expr: absent(up{RELEASE})
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: Prometheus has no target for the proxy, so its other alerts cannot fire.

- alert: NodegateProxyDown
  expr: up{RELEASE} == 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: The proxy on {{ $labels.node }} does not answer scrapes.

- alert: NodegateProxyDataStale
  expr: nodegate_api_data_age_seconds{RELEASE} > 30
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: The proxy on {{ $labels.node }} cannot follow changes in the cluster.

# A change is waiting, and no sync has succeeded since, or lately. A busy proxy nearly always has a change waiting.
# The ranges bridge the restarts that the liveness probe causes, and `up` leaves out pods that are gone.
- alert: NodegateProxySyncStuck
  expr: |-
    max without (ip_family) (
      max_over_time(kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{RELEASE}[10m])
      unless
        max_over_time(kubeproxy_sync_proxy_rules_last_timestamp_seconds{RELEASE}[10m])
        >= max_over_time(kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{RELEASE}[10m])
      unless changes(kubeproxy_sync_proxy_rules_last_timestamp_seconds{RELEASE}[3m]) > 0
    )
    and up{RELEASE}
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: Changes to Services are not reaching the kernel on {{ $labels.node }}.

- alert: NodegateProxyServicesSetAside
  expr: nodegate_services_set_aside{RELEASE} > 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: The kernel on {{ $labels.node }} refuses the rules of some Services.

- alert: NodegateProxyRival
  expr: nodegate_rival_proxy{RELEASE} == 1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: kube-proxy seems to be running beside nodegate on {{ $labels.node }}.

- alert: NodegateProxyFrequentRepairs
  expr: increase(nodegate_repairs_total{RELEASE}[10m]) > 3
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Another program keeps changing the proxy's rules on {{ $labels.node }}.

- alert: NodegateProxyConfigInvalid
  expr: nodegate_config_invalid{RELEASE} == 1
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: The proxy's configuration on {{ $labels.node }} is invalid, so its next start would fail.

- alert: NodegateProxyRestartPending
  expr: nodegate_config_pending_restart{RELEASE} == 1
  for: 1h
  labels: {severity: info}
  annotations:
    summary: The proxy on {{ $labels.node }} needs a restart to use its new configuration.

# `source_not_allowed` is left out of both, since it is what the Service asks for.
- alert: NodegateServiceWithoutEndpoints
  expr: |-
    sum by (service_namespace, service_name) (
      rate(nodegate_service_connections_total{RELEASE, outcome=~"no_.*"}[5m])
    )
    / sum by (service_namespace, service_name) (
      rate(nodegate_service_connections_total{RELEASE, outcome=~"forwarded|no_.*"}[5m])
    )
    > 0.05
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: >-
      {{ $value | humanizePercentage }} of the connections to
      {{ $labels.service_namespace }}/{{ $labels.service_name }} find no endpoint.

- alert: NodegateServiceEndpointsFail
  expr: |-
    sum by (service_namespace, service_name) (
      rate(nodegate_service_connections_total{RELEASE, outcome=~"endpoint_.*"}[5m])
    )
    / sum by (service_namespace, service_name) (
      rate(nodegate_service_connections_total{RELEASE, outcome=~"forwarded|no_.*"}[5m])
    )
    > 0.05
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: >-
      {{ $value | humanizePercentage }} of the connections to
      {{ $labels.service_namespace }}/{{ $labels.service_name }} are refused or unanswered by their endpoint.
