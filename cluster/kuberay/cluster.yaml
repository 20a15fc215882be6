# A cluster to submit to. docs/clusters.md says what the secret `rollcast` holds.
#   kubectl apply -f cluster/kuberay/cluster.yaml
#   kubectl port-forward service/rollcast-cluster-head-svc 8265
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rollcast-cluster  # KubeRay keeps Ray's token in a secret of this name, so not `rollcast`
spec:
  authOptions: {mode: token}
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: YOUR_REGISTRY/rollcast:latest
            envFrom: [{secretRef: {name: rollcast}}]
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: runners
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: YOUR_REGISTRY/rollcast:latest
              envFrom: [{secretRef: {name: rollcast}}]
              resources:
                limits: {cpu: "8", memory: 16Gi}
    - groupName: learners  # their nodes need NVIDIA's driver 580 or later, and no V100
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: YOUR_REGISTRY/rollcast:latest
              envFrom: [{secretRef: {name: rollcast}}]
              resources:
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
