# The cases of alerts.rs. Each maps series to 90 minutes of samples, one a minute, in promtool's notation.
# POD stands for the labels of the daemon's target. Its `up` is 1 unless the case says otherwise.

NodegateProxyAbsent:
  fires:
    the target is gone: {"up{POD}": 1x10 stale}
  quiet:
    the target comes back: {"up{POD}": 1x10 stale _x5 1x80}
NodegateProxyDown:
  fires:
    scrapes fail: {"up{POD}": 1x10 0x80}
  quiet:
    a restart: {"up{POD}": 1x10 0x2 1x80}
NodegateProxyDataStale:
  fires:
    an outage: {"nodegate_api_data_age_seconds{POD}": 0+60x90}
  quiet:
    a short outage: {"nodegate_api_data_age_seconds{POD}": 0+60x3 0x90}
    a small age: {"nodegate_api_data_age_seconds{POD}": 30x90}
NodegateProxySyncStuck:
  fires:
    both families are stuck:
      kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{POD, ip_family="IPv4"}: 1x10 2x80
      kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{POD, ip_family="IPv6"}: 1x10 2x80
      kubeproxy_sync_proxy_rules_last_timestamp_seconds{POD, ip_family="IPv4"}: 1x90
      kubeproxy_sync_proxy_rules_last_timestamp_seconds{POD, ip_family="IPv6"}: 1x90
    it restarts and never syncs:
      kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{POD, ip_family="IPv4"}: 1 2 stale _ 3 4 stale _ 5 6 stale
  quiet:
    idle:
      kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{POD, ip_family="IPv4"}: 1x90
      kubeproxy_sync_proxy_rules_last_timestamp_seconds{POD, ip_family="IPv4"}: 2x90
    busy:
      kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{POD, ip_family="IPv4"}: 1+60x90
      kubeproxy_sync_proxy_rules_last_timestamp_seconds{POD, ip_family="IPv4"}: 0+60x90
    a pod is replaced with a change waiting:
      up{POD}: 1x10 stale
      up{POD, generation="next"}: _x11 1x80
      kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{POD, ip_family="IPv4"}: 1+60x10 stale
      kubeproxy_sync_proxy_rules_last_timestamp_seconds{POD, ip_family="IPv4"}: 0+60x10 stale
NodegateProxyServicesSetAside:
  fires:
    one stays aside: {"nodegate_services_set_aside{POD}": 1x90}
  quiet:
    a retry succeeds: {"nodegate_services_set_aside{POD}": 1x2 0x90}
NodegateProxyRival:
  fires:
    kube-proxy stays: {"nodegate_rival_proxy{POD}": 1x90}
  quiet:
    a takeover: {"nodegate_rival_proxy{POD}": 1x10 0x80}
NodegateProxyFrequentRepairs:
  fires:
    one a minute: {"nodegate_repairs_total{POD}": 0+1x90}
  quiet:
    one burst: {"nodegate_repairs_total{POD}": 0x10 20x80}
    one in five minutes: {"nodegate_repairs_total{POD}": 0+0.2x90}
NodegateProxyConfigInvalid:
  fires:
    it stays invalid: {"nodegate_config_invalid{POD}": 1x90}
  quiet:
    it is corrected: {"nodegate_config_invalid{POD}": 1x2 0x90}
NodegateProxyRestartPending:
  fires:
    nobody restarts it: {"nodegate_config_pending_restart{POD}": 1x90}
  quiet:
    a rollout arrives: {"nodegate_config_pending_restart{POD}": 1x45 0x45}

NodegateServiceWithoutEndpoints:
  fires:
    it has never had an endpoint:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="no_endpoints"}: 0+60x90
    some nodes have none:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="forwarded"}: 0+600x90
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="no_local_endpoints"}: 0+60x90
  quiet:
    a restart of its only pod:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="forwarded"}: 0+60x90
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="no_endpoints"}: 0x10 0+60x2 120x78
    strangers are kept out:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="forwarded"}: 0+60x90
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="source_not_allowed"}: 0+600x90
NodegateServiceEndpointsFail:
  fires:
    one pod of three refuses:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="forwarded"}: 0+90x90
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="endpoint_refused"}: 0+30x90
    a node is silent:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="forwarded"}: 0+90x90
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="endpoint_unanswered"}: 0+9x90
  quiet:
    one in a hundred:
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="forwarded"}: 0+100x90
      nodegate_service_connections_total{POD, service_namespace="shop", service_name="web", outcome="endpoint_refused"}: 0+1x90
NodegateIAMAbsent:
  fires:
    the target is gone: {"up{POD}": 1x10 stale}
  quiet:
    the target comes back: {"up{POD}": 1x10 stale _x5 1x80}
NodegateIAMDown:
  fires:
    scrapes fail: {"up{POD}": 1x10 0x80}
  quiet:
    a restart: {"up{POD}": 1x10 0x2 1x80}
NodegateIAMDataStale:
  fires:
    an outage: {"nodegate_api_data_age_seconds{POD}": 0+60x90}
  quiet:
    a short outage: {"nodegate_api_data_age_seconds{POD}": 0+60x3 0x90}
NodegateIAMSTSFailing:
  fires:
    two roles fail:
      kube2iam_iam_request_duration_seconds_count{POD, code="UnknownError", role_arn="a"}: 1+8x90
      kube2iam_iam_request_duration_seconds_count{POD, code="Throttling", role_arn="b"}: 1+8x90
  quiet:
    one role is denied:
      kube2iam_iam_request_duration_seconds_count{POD, code="Success", role_arn="a"}: 1+1x90
      kube2iam_iam_request_duration_seconds_count{POD, code="AccessDenied", role_arn="b"}: 1+8x90
    a short outage:
      kube2iam_iam_request_duration_seconds_count{POD, code="UnknownError", role_arn="a"}: 1 9 17x90
NodegateIAMRequestsRefused:
  fires:
    a pod keeps asking:
      nodegate_iam_denials_total{POD, reason="RoleNotAllowed"}: 1+1x90
  quiet:
    routine refusals:
      nodegate_iam_denials_total{POD, reason="NoRole"}: 1+1x90
      nodegate_iam_denials_total{POD, reason="HiddenPath"}: 1+1x90
    one burst:
      nodegate_iam_denials_total{POD, reason="UnknownCaller"}: 1x10 50x80
NodegateIAMMetadataUnreachable:
  fires:
    no answer: {"kube2iam_healthcheck_status{POD}": 1x10 0x80}
  quiet:
    one poll fails: {"kube2iam_healthcheck_status{POD}": 1x10 0 1x80}
NodegateIAMFrequentRepairs:
  fires:
    one a minute: {"nodegate_iam_redirect_repairs_total{POD}": 0+1x90}
  quiet:
    one burst: {"nodegate_iam_redirect_repairs_total{POD}": 0x10 20x80}
