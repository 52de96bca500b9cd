# Leads a training job. The cluster's workers do the work.
apiVersion: batch/v1
kind: Job
metadata:
  name: psrpc-train
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {psrpc/client: "true"}
    spec:
      restartPolicy: Never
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
        - name: train
          image: psrpc:local
          # For your own files: [train, /data/train.csv, --test, /data/test.csv, --out, /data/models/mine]
          args: [demo, --out, /data/models/demo]
          env:
            - {name: PSRPC_TOKEN_FILE, value: /run/psrpc/token}
            - {name: PSRPC_SCHEDULER, value: "psrpc-scheduler:7400"}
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
            - {name: data, mountPath: /data}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: token
          secret: {secretName: psrpc-token, defaultMode: 0440}
        - name: data
          persistentVolumeClaim: {claimName: psrpc-data}
