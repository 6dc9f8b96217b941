apiVersion: matryoshka.onmetal.de/v1alpha1
kind: ControlPlane
metadata:
  name: demo
spec:
  version: 1.37.4
