# The Services of `nodegate demo`. Pods are invented for those that have no EndpointSlice.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  ports:
    - port: 80
      targetPort: 8080
---
apiVersion: v1
kind: Service
metadata:
  name: dns
  annotations:
    nodegate/scheduler: round-robin
spec:
  ipFamilies: [IPv6]
  ports:
    - port: 53
      protocol: UDP
---
apiVersion: v1
kind: Service
metadata:
  name: cart
spec:
  sessionAffinity: ClientIP
  ports:
    - port: 443
      targetPort: 8443
---
apiVersion: v1
kind: Service
metadata:
  name: retired
spec:
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: retired-1
  labels:
    kubernetes.io/service-name: retired
addressType: IPv4
endpoints: []
