# A policy behind the service rollcast-policy-serve-svc, port 8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rollcast-policy
spec:
  serveConfigV2: |
    applications:
      - name: policy
        import_path: rollcast.serving.on_ray:application
        args: {path: "s3://YOUR_BUCKET/halfcheetah", replicas: 4}
  rayClusterConfig:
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
      - groupName: replicas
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
