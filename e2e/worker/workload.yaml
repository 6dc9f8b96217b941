# What the scenario `worker` runs in a tenant. The Secret `served` holds the certificate of the Service `served`.
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: client
    image: docker.io/curlimages/curl:8.11.1
    command: [sh, -c, 'while sleep 0.2; do echo "tick $((count += 1))"; done']
---
apiVersion: v1
kind: ConfigMap
metadata: {name: served}
data:
  # One HTTP exchange: a refusal for an AdmissionReview, and an API's discovery for all else.
  answer.sh: |
    read -r method _
    length=0
    while read -r name value && [ "${#name}" -gt 1 ]; do
      case $name in [Cc]ontent-[Ll]ength:) length=${value%?} ;; esac
    done
    body='{"kind": "APIResourceList", "groupVersion": "test.example/v1", "resources": []}'
    if [ "$method" = POST ]; then
      uid=$(head -c "$length" | grep -o '"uid":"[^"]*"' | head -n 1)
      body='{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response":
        {'$uid', "allowed": false, "status": {"message": "the webhook was here"}}}'
    fi
    printf 'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: %s\r\n\r\n%s' "${#body}" "$body"
---
apiVersion: v1
kind: Pod
metadata: {name: served, labels: {app: served}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: served
    image: docker.io/alpine/socat:1.8.0.1
    command: [socat, "OPENSSL-LISTEN:8443,fork,reuseaddr,verify=0,cert=/served/tls.crt,key=/served/tls.key", "EXEC:sh /served/answer.sh"]
    volumeMounts: [{name: served, mountPath: /served}]
  volumes:
  - {name: served, projected: {sources: [{secret: {name: served}}, {configMap: {name: served}}]}}
---
apiVersion: v1
kind: Service
metadata: {name: served}
spec: {selector: {app: served}, ports: [{port: 443, targetPort: 8443}]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: served}
webhooks:
- name: served.test.example
  admissionReviewVersions: [v1]
  sideEffects: None
  timeoutSeconds: 5
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [resourcequotas]}]
  clientConfig: {caBundle: CA_BUNDLE, service: {namespace: default, name: served}}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.test.example}
spec:
  group: test.example
  version: v1
  groupPriorityMinimum: 1
  versionPriority: 1
  caBundle: CA_BUNDLE
  service: {namespace: default, name: served}
