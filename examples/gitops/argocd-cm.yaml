# Merge this into Argo CD's ConfigMap. It judges every kind of the group by the same conditions.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
  namespace: argocd
  labels: {app.kubernetes.io/part-of: argocd}
data:
  resource.customizations: |
    matryoshka.onmetal.de/*:
      health.lua: |
        -- An operator that is confined to some namespaces writes no status on a class.
        if (obj.kind == "ControlPlaneClass" and obj.status == nil) or obj.kind == "ControlPlaneTemplate" or obj.kind == "SSHHost" then
          return {status = "Healthy", message = "It only holds settings"}
        end
        if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
          return {status = "Progressing", message = "Waiting for the operator"}
        end
        if obj.status.sleep ~= nil and obj.status.sleep.stage == "Asleep" then
          return {status = "Healthy", message = "It sleeps"}
        end
        for _, rule in ipairs({{"Suspended", "Suspended"}, {"Stalled", "Degraded"}, {"Reconciling", "Progressing"}, {"Ready", "Healthy"}}) do
          for _, condition in ipairs(obj.status.conditions or {}) do
            if condition.type == rule[1] and condition.status == "True" then
              return {status = rule[2], message = condition.message}
            end
          end
        end
        return {status = "Progressing", message = "Waiting for the operator"}
