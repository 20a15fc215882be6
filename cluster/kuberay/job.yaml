# One experiment, on a cluster that lives as long as it does.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollcast-halfcheetah
spec:
  entrypoint: >-
    rollcast train halfcheetah config.num_env_runners=4 config.num_envs_per_env_runner=2
    config.num_learners=1 config.num_gpus_per_learner=1
    --address auto --out s3://YOUR_BUCKET/halfcheetah
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "40"}
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
