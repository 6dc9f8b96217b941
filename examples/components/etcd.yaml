# One member on one volume: enough to try things, with no redundancy.
apiVersion: v1
kind: Service
metadata:
  name: demo-etcd
spec:
  selector: {app: demo-etcd}
  ports:
  - {name: client, port: 2379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: demo-etcd
spec:
  serviceName: demo-etcd
  selector:
    matchLabels: {app: demo-etcd}
  template:
    metadata:
      labels: {app: demo-etcd}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: etcd
        image: quay.io/coreos/etcd:v3.7.5
        command:
        - /usr/local/bin/etcd
        - --data-dir=/data/etcd
        - --listen-client-urls=https://0.0.0.0:2379
        - --advertise-client-urls=https://demo-etcd:2379
        - --listen-peer-urls=http://127.0.0.1:2380
        - --listen-metrics-urls=http://0.0.0.0:2381
        - --cert-file=/tls/tls.crt
        - --key-file=/tls/tls.key
        - --trusted-ca-file=/tls/ca.crt
        - --client-cert-auth
        readinessProbe:
          httpGet: {path: /health, port: 2381}
          periodSeconds: 1
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: tls, mountPath: /tls}
      volumes:
      - name: tls
        secret: {secretName: demo-etcd}
  volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 1Gi}
