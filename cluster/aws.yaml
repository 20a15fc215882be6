# ray up cluster/aws.yaml
# docs/clusters.md says what to prepare: the image, the AMI, two instance profiles and a token.
cluster_name: rollcast
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/rollcast:latest
  container_name: rollcast
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env NVIDIA_VISIBLE_DEVICES=all  # Ray picks NVIDIA's runtime, which shows no GPU without this
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    # No CPUs, so that no trial competes with the cluster's own processes.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # With Docker and NVIDIA's driver 580 or later. Ray's default AMI dates from CUDA 11.
      ImageId: &ami YOUR_AMI
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
  runners:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      IamInstanceProfile: &profile {Name: YOUR_WORKER_PROFILE}
      InstanceMarketOptions: {MarketType: spot}
  learners:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
