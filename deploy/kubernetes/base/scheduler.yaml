# Everyone connects here. Its address outlives the pod, so a restart waits for no DNS cache.
apiVersion: v1
kind: Service
metadata:
  name: psrpc-scheduler
  labels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
spec:
  publishNotReadyAddresses: true  # Servers and sessions should find a restarted scheduler at once.
  selector: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: psrpc-scheduler-headless
  labels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: metrics, port: 9400, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: psrpc-scheduler
  labels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
spec:
  replicas: 1  # Without etcd, a second would be another cluster at the same address.
  serviceName: psrpc-scheduler-headless
  selector:
    matchLabels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: scheduler}
    spec:
      terminationGracePeriodSeconds: 600  # It writes a checkpoint as it stops.
      shareProcessNamespace: true  # As process 1, psrpc would miss a SIGTERM that came while it starts.
      automountServiceAccountToken: false
      enableServiceLinks: false  # Kubernetes would add PSRPC_* variables of its own.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: psrpc:local
          args: [scheduler]
          env:
            - {name: PSRPC_TOKEN_FILE, value: /run/psrpc/token}
            - {name: PSRPC_LISTEN, value: "0.0.0.0:7400"}
            - {name: PSRPC_METRICS_PORT, value: "9400"}
            - {name: PSRPC_LOG_LEVEL, value: info}
            - {name: PSRPC_SERVERS, value: "3"}
            - {name: PSRPC_REPLICAS, value: "2"}
            - {name: PSRPC_STATE_DIR, value: /state}
            - {name: PSRPC_CHECKPOINT_DIR, value: /checkpoints}
            - {name: PSRPC_CHECKPOINT_EVERY, value: "300"}
            - {name: PSRPC_CHECKPOINT_INCREMENTAL, value: "false"}
            - {name: PSRPC_RESTORE, value: latest}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: metrics, containerPort: 9400}
          startupProbe:
            grpc: {port: 7400}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            grpc: {port: 7400}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7400, service: psrpc.v1.Scheduler}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 3Gi}  # It may hold 2 GiB of the files that are saved with checkpoints.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /run/psrpc, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: token
          secret: {secretName: psrpc-token, defaultMode: 0440}
        - name: checkpoints
          persistentVolumeClaim: {claimName: psrpc-checkpoints}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
