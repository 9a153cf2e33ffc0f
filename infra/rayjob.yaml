# One study on KubeRay. docs/cluster.md says what to change and what must exist first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: recombo
spec:
  # The study is on a volume, so a retry goes on from where the last try stopped. KubeRay never
  # retries after its own deadline, so `timeout` ends each try, and the deadline is a last resort.
  entrypoint: >-
    timeout --foreground 4h env --chdir=/studies/my-study recombo run -S cluster.code=image
    -S train.workers=2 -S train.gpus=2 -S infer.gpus=2 -S infer.actors=4
  backoffLimit: 2
  activeDeadlineSeconds: 46800
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray starts no head without a token. KubeRay 1.6 or later makes one, and hands it round.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    # With the default of a minute, the GPUs would be given up between two stages.
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 900}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: &unprivileged
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
          containers:
            - name: ray-head
              image: recombo:cuda
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: studies, mountPath: /studies}
          volumes: &volumes
            - name: studies
              persistentVolumeClaim: {claimName: recombo-studies}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: recombo:cuda
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
