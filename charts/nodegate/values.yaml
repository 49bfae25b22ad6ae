# One release runs one daemon, in the release's namespace. docs/reference/manifests.md describes every value.

# The daemon to run: proxy or iam.
component: proxy
# Required: the image, in a registry that the nodes can reach. Write it as one reference, or as
#   image: {repository: registry.example/nodegate, tag: 0.1.0, digest: "sha256:..."}
# Without a tag or a digest, the tag is the chart's appVersion.
image: null
imagePullPolicy: IfNotPresent
# The Secrets that are needed to pull the image, each as a name or as {name: NAME}.
imagePullSecrets: []

# Required for the proxy: the API servers' own addresses, or their load balancer's, as https://HOST:PORT.
apiServers: []
# Accept an address in apiServers even though it looks like the ClusterIP of the kubernetes Service.
notClusterIP: false
# How the daemon runs and gets its identity: configmap, in-cluster or static-pod.
# Empty means configmap for the proxy, and in-cluster for iam.
style: ""

# Which nodes run the daemon. By default, every Linux node does.
nodeSelector: {}
# Empty means that every taint is tolerated.
tolerations: []
affinity: {}
# Allow nodeSelector, tolerations and affinity to keep the IAM agent off some nodes.
# Every pod on such a node can use the node's own AWS role.
allowUncoveredNodes: false
# The key of a taint that the IAM agent removes from its own node once it is ready.
startupTaint: ""
# Give the IAM agent an init container that writes a systemd unit on the node.
# After a reboot, that unit keeps pods from the node's AWS role until the agent has started.
bootGuard: true
# Credentials servers for the IAM agent. Only they call STS, so workers need no sts:AssumeRole.
iamServer:
  enabled: false
  # The labels of the trusted nodes that run them. Empty means the control plane.
  nodeSelector: {}

# The proxy's KubeProxyConfiguration, either as text (use --set-file) or as nested fields.
config: null
# The daemon's flags, each written as --name or --name=value.
# They may refer to $(NODE_NAME), $(HOST_IP) and any variable in env.
args: []

# How pods are replaced, as in a DaemonSet. By default one node changes at a time, and dead nodes do not count.
updateStrategy: {}
# For how long a new pod must be ready before the next node changes.
minReadySeconds: 5
priorityClassName: system-node-critical
# These are added to every object, and to the pods.
commonLabels: {}
commonAnnotations: {}

# These are added to the daemon's pod, and are written as in a pod's manifest.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
# Empty means requests of 32Mi of memory, and of 50m of CPU for the proxy or 10m for iam.
resources: {}

# A PodMonitor, for the Prometheus Operator. The proxy needs a metricsBindAddress that is not on loopback.
podMonitor:
  enabled: false
  # How often to scrape, such as 30s. Empty means Prometheus's own interval. The alerts need 1m or less.
  interval: ""
  # Labels for the PodMonitor, such as those that your Prometheus selects.
  labels: {}
# A PrometheusRule with the alerts that docs/guides/alerts.md describes.
alerts:
  enabled: false
  # Labels for the PrometheusRule, such as those that your Prometheus selects.
  labels: {}
  # The URL of your copy of this repository. Each alert links to docs/guides/alerts.md below it.
  runbookBaseURL: ""
# For the proxy: a ConfigMap with a Grafana dashboard of the Services' connections and failures.
dashboard:
  enabled: false
  # Labels for the ConfigMap. This one is what Grafana's sidecar usually looks for.
  labels: {grafana_dashboard: "1"}
