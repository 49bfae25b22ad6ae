# One release runs one daemon, in the release's namespace. docs/reference/manifests.md describes each choice.

# proxy or iam.
component: proxy
# Required: the image, in a registry that the nodes can reach.
image: ""
imagePullPolicy: IfNotPresent
# The names of Secrets.
imagePullSecrets: []

# Required for the proxy: the API servers' own addresses, or their load balancer's, as https://HOST:PORT.
apiServers: []
# Accept one that looks like the ClusterIP of the kubernetes Service.
notClusterIP: false
# configmap, in-cluster or static-pod. Empty means configmap for the proxy, and in-cluster for iam.
style: ""

nodeSelector: {}
# Empty means that every taint is tolerated.
tolerations: []
affinity: {}
# Let the three above keep the IAM agent off some nodes, whose pods then get the node's role.
allowUncoveredNodes: false
# The key of a taint that the IAM agent lifts from its own node, once it is ready.
startupTaint: ""
# Let the IAM agent's pod write a systemd unit, which keeps pods from the node's role after a reboot.
bootGuard: true

# The proxy's KubeProxyConfiguration: its text, as from --set-file, or its fields.
config: null
# The daemon's flags, as --name or --name=value. They may use $(NODE_NAME), $(HOST_IP) and anything in env.
args: []

# These have the shapes of their namesakes in a pod.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
# Empty means requests of 32Mi, and of 50m for the proxy or 10m for iam.
resources: {}
