# A Ray cluster on Kubernetes: a CPU head, up to eight GPU workers on demand, and a zoo in a bucket.
# Build the image from a clone with: pip install -c constraints.txt '.[s3]' 'ray[default]'
# The secret heron-zoo holds HERON_ZOO and the bucket's AWS_* settings. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: heron-bench, namespace: default}
spec:
  # Without it, KubeRay's probes need wget in the image.
  rayVersion: 2.61.0
  # Ray's head does not start without a token.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  headGroupSpec:
    # The head runs the command alone. Trials and scans go to the workers.
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: head
            image: REPLACE-ME
            envFrom: [{secretRef: {name: heron-zoo}}]
            env:
              - {name: HERON_ADDRESS, value: auto}
              - {name: HERON_AUTOSCALING, value: "1"}
            resources: {limits: {cpu: 4, memory: 16Gi}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: REPLACE-ME
              envFrom: [{secretRef: {name: heron-zoo}}]
              env:
                # At Ray's own niceness of 15, any busy program would starve the workers.
                - {name: RAY_worker_niceness, value: "0"}
                - {name: HERON_CACHE_DIR, value: /cache}
                - {name: HERON_CACHE_GB, value: "60"}
              resources: {limits: {cpu: 8, memory: 30Gi, nvidia.com/gpu: 1}}
              volumeMounts: [{name: cache, mountPath: /cache}]
          # Models that are in use may take the cache past its limit.
          volumes: [{name: cache, emptyDir: {sizeLimit: 100Gi}}]
