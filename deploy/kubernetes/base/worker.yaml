apiVersion: apps/v1
kind: Deployment
metadata:
  name: psrpc-worker
  labels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: worker}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: psrpc, app.kubernetes.io/component: worker}
    spec:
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
        - name: worker
          image: psrpc:local
          args: [worker]
          env:
            - {name: PSRPC_TOKEN_FILE, value: /run/psrpc/token}
            - {name: PSRPC_LISTEN, value: "0.0.0.0:7400"}
            - {name: PSRPC_METRICS_PORT, value: "9400"}
            - {name: PSRPC_LOG_LEVEL, value: info}
            - {name: PSRPC_SCHEDULER, value: "psrpc-scheduler:7400"}
            - name: PSRPC_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: PSRPC_DATA_ROOT, value: /data}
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
            grpc: {port: 7400}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /run/psrpc, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: token
          secret: {secretName: psrpc-token, defaultMode: 0440}
        - name: data
          persistentVolumeClaim: {claimName: psrpc-data}
