# A checkout with a launch script of its own, and a suite that is no product of axes.
torch: [2.10.0]

repros:
  checkpoints:
    project: {path: ., install: editable}
    setup: python -m trainer.data
    metrics:
      loss: {compare: exact, rtol: 1.0e-4}
    parity: {metric: loss, baseline: {case: uninterrupted}, rtol: 1.0e-4}
    cases:
      uninterrupted:
        command: ./launch.sh 1 --steps 4
      resume:
        ranks: 2
        command:
          - ./launch.sh {world_size} --steps 2 --save {out}/checkpoint
          - ./launch.sh {world_size} --steps 2 --load {out}/checkpoint
      resume_on_fewer_ranks:
        ranks: 2
        command:
          - ./launch.sh {world_size} --steps 2 --save {out}/checkpoint
          - ./launch.sh 1 --steps 2 --load {out}/checkpoint
