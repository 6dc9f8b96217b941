# Logs the status of each request to the example's API server. curl adds a line for any failure.
apiVersion: v1
kind: Pod
metadata:
  name: poller
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 100
    seccompProfile: {type: RuntimeDefault}
  containers:
  - name: poller
    image: docker.io/curlimages/curl:8.11.1
    command:
    - sh
    - -c
    - |
      for request in $(seq 6000); do
        curl --silent --show-error --max-time 20 --output /dev/null --write-out '%{http_code}\n' \
          --cacert /tls/ca.crt --cert /tls/tls.crt --key /tls/tls.key https://demo/api/v1/namespaces/default
        sleep 0.1
      done
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
    volumeMounts: [{name: tls, mountPath: /tls}]
  volumes: [{name: tls, secret: {secretName: demo-admin}}]
