# Tests every GPU of as many nodes as `completions` says. Afterwards, wherever the volume is
# mounted, run: te-conformance fleet /reports
apiVersion: batch/v1
kind: Job
metadata:
  name: te-conformance
spec:
  completions: 4
  parallelism: 4
  completionMode: Indexed
  # A node that fails is a result: it is not retried, and it does not stop the others.
  backoffLimitPerIndex: 0
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: node
          image: te-conformance # Built from ci/Dockerfile.
          command: [te-conformance, node]
          args:
            - --report=/reports
            - --node-name=$(NODE_NAME)
            - --require=gpus=8
            - --require=fp8
            - --require=te
            - -m
            - fp8
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          resources:
            limits:
              nvidia.com/gpu: "8" # All of a node's, so that no two pods share one.
          volumeMounts:
            - { name: reports, mountPath: /reports }
            - { name: shm, mountPath: /dev/shm } # For the all-reduce of --level=full.
      volumes:
        - name: shm
          emptyDir: { medium: Memory }
        - name: reports
          persistentVolumeClaim: { claimName: te-conformance-reports } # ReadWriteMany.
