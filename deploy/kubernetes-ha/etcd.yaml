apiVersion: v1
kind: Service
metadata:
  name: psrpc-etcd
  labels: {app.kubernetes.io/name: psrpc-etcd}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # No member is ready until it has found another.
  selector: {app.kubernetes.io/name: psrpc-etcd}
  ports:
    - {name: client, port: 2379, targetPort: client}
    - {name: peer, port: 2380, targetPort: peer}
    - {name: metrics, port: 2381, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: psrpc-etcd
  labels: {app.kubernetes.io/name: psrpc-etcd}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: psrpc-etcd}
---
# etcd asks for no password, so this is all that guards the cluster's state.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psrpc-etcd
  labels: {app.kubernetes.io/name: psrpc-etcd}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: psrpc-etcd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
      ports:
        - {port: 2379, protocol: TCP}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: psrpc-etcd}
      ports:
        - {port: 2380, protocol: TCP}
    - from:
        - namespaceSelector:
            matchLabels: {psrpc/metrics: "true"}
      ports:
        - {port: 2381, protocol: TCP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: psrpc-etcd
  labels: {app.kubernetes.io/name: psrpc-etcd}
spec:
  replicas: 3  # Never scale it: the members are listed below.
  serviceName: psrpc-etcd
  podManagementPolicy: Parallel
  minReadySeconds: 30  # A new pod has a new address, and DNS may give the others the old one for this long.
  selector:
    matchLabels: {app.kubernetes.io/name: psrpc-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: psrpc-etcd}
    spec:
      terminationGracePeriodSeconds: 60
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: psrpc-etcd}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app.kubernetes.io/name: psrpc-etcd}
      containers:
        - name: etcd
          image: etcd
          command: [etcd]
          env:
            - name: ETCD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: ETCD_DATA_DIR, value: /var/lib/etcd/data}
            - {name: ETCD_LISTEN_CLIENT_URLS, value: "http://0.0.0.0:2379"}
            - {name: ETCD_LISTEN_PEER_URLS, value: "http://0.0.0.0:2380"}
            - {name: ETCD_LISTEN_METRICS_URLS, value: "http://0.0.0.0:2381"}
            - {name: ETCD_ADVERTISE_CLIENT_URLS, value: "http://$(ETCD_NAME).psrpc-etcd:2379"}
            - {name: ETCD_INITIAL_ADVERTISE_PEER_URLS, value: "http://$(ETCD_NAME).psrpc-etcd:2380"}
            - name: ETCD_INITIAL_CLUSTER
              value: "psrpc-etcd-0=http://psrpc-etcd-0.psrpc-etcd:2380,\
                psrpc-etcd-1=http://psrpc-etcd-1.psrpc-etcd:2380,\
                psrpc-etcd-2=http://psrpc-etcd-2.psrpc-etcd:2380"
            # Made by hand, to replace a member whose volume is lost. A change to this file would restart the others.
            - name: ETCD_INITIAL_CLUSTER_STATE
              valueFrom: {configMapKeyRef: {name: psrpc-etcd, key: state, optional: true}}
            - {name: ETCD_AUTO_COMPACTION_RETENTION, value: 5m}  # Otherwise it keeps every change, and fills up.
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # If all pods stop at once, the last checkpoint still needs etcd. Needs Kubernetes 1.30.
          lifecycle:
            preStop:
              sleep: {seconds: 30}
          # A member is live without the others, and ready only with one of them.
          startupProbe:
            tcpSocket: {port: peer}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {port: metrics, path: "/health?serializable=true&exclude=NOSPACE"}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}  # Its 2 GiB quota, a copy while it is defragmented, and its log.
