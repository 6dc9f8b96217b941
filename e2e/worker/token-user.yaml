# Asks the API twice a second with a token of ten minutes, and logs each status. `rereading` follows the CA, and
# `stale` keeps the one that it started with, as most programs do.
apiVersion: v1
kind: Pod
metadata: {name: token-user}
spec:
  nodeName: worker
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  containers:
  - name: user
    image: docker.io/curlimages/curl:8.11.1
    command:
    - sh
    - -c
    - |
      ask() {
        curl --silent --show-error --max-time 30 --output /dev/null --write-out "$1 %{http_code}\n" --cacert "$2" \
          --oauth2-bearer "$(cat /account/token)" "https://$KUBERNETES_SERVICE_HOST/api"
      }
      cp /account/ca.crt /tmp/ca.crt
      while sleep 1; do ask rereading /account/ca.crt; ask stale /tmp/ca.crt; done
    volumeMounts: [{name: account, mountPath: /account}]
  volumes:
  - name: account
    projected:
      sources:
      - serviceAccountToken: {path: token, expirationSeconds: 600}
      - configMap: {name: kube-root-ca.crt}
