# A Ray cluster on AWS: a CPU head, up to eight GPU workers on demand, and a zoo in S3.
# Fill in each REPLACE-ME, then run `ray up cluster.yaml` in a clone. See docs/clusters.md.
cluster_name: heron-bench
max_workers: 8
idle_timeout_minutes: 5

# `ray up` makes a token on your machine and copies it to every node.
auth_mode: token
auth:
  ssh_user: ubuntu

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

head_node_type: head
available_node_types:
  head:
    # The head runs the command alone. Trials and scans go to the workers.
    resources: {CPU: 0}
    node_config:
      <<: &machine
        # Ubuntu 24.04 with NVIDIA's driver, such as AWS's Deep Learning Base GPU image.
        ImageId: ami-REPLACE-ME
        # It must admit SSH from you, and everything between its own members.
        SecurityGroupIds: [sg-REPLACE-ME]
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}}
      InstanceType: m6i.xlarge
      # Its role needs the bucket, and may start and end workers and pass them their role.
      IamInstanceProfile: {Name: head-profile-REPLACE-ME}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      # Its role needs the bucket alone. Without one, a worker cannot reach the zoo.
      IamInstanceProfile: {Name: worker-profile-REPLACE-ME}

# The package comes from this clone. It is not on PyPI.
file_mounts:
  ~/heron-bench/heron_bench: heron_bench
  ~/heron-bench/benchmarks: benchmarks
  ~/heron-bench/pyproject.toml: pyproject.toml
  ~/heron-bench/constraints.txt: constraints.txt
  ~/heron-bench/README.md: README.md
  ~/heron-bench/LICENSE: LICENSE
rsync_exclude: ["**/__pycache__"]

initialization_commands:
  # A new machine is still installing its own updates.
  - sudo cloud-init status --wait || true
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv

setup_commands:
  - python3 -m venv ~/venv
  - >-
    ~/venv/bin/pip install --constraint ~/heron-bench/constraints.txt
    ~/heron-bench'[s3]' 'ray[default]==2.61.0' boto3
  - |
    printf 'export %s\n' > ~/.heron-env \
      'PATH=~/venv/bin:$PATH' \
      HERON_ADDRESS=auto \
      HERON_ZOO=s3://bucket-REPLACE-ME/zoo \
      HERON_CACHE_GB=80 \
      AWS_DEFAULT_REGION=us-west-2 \
      HERON_CPUS_PER_TASK=1 \
      HERON_AUTOSCALING=1 \
      RAY_USAGE_STATS_ENABLED=0
  - grep -qs heron-env ~/.bashrc || echo '. ~/.heron-env' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# At Ray's own niceness of 15, any busy program would starve the workers.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_worker_niceness=0 ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml
    --include-dashboard=false --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
    --disable-usage-stats
