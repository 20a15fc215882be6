# ray up cluster/aws.yaml
# First push the image, create the instance profile (with access to your bucket), and write a token:
#   ray get-auth-token --generate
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
  run_options: ["--ulimit nofile=65536:65536", "--env RAY_AUTH_MODE=token"]
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    # No CPUs, so that no trial competes with the cluster's own processes.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
      IamInstanceProfile: &profile {Name: YOUR_INSTANCE_PROFILE}
  runners:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
      InstanceMarketOptions: {MarketType: spot}
  learners:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
