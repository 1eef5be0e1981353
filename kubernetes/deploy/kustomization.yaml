apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kv.yaml, webhook.yaml, policies.yaml] # add backup.yaml for a backup each night
images:
  - {name: autopilot, newName: registry.example/autopilot, newTag: dev} # yours, from the Dockerfile
