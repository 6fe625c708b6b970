# DeepSpeed's own launcher, on this machine's CPU.
torch: [2.10.0]

repros:
  zero:
    # Without --hostfile the launcher reads /job/hostfile, and logs in to the hosts that it lists.
    command: >-
      deepspeed --hostfile /dev/null --master_addr 127.0.0.1 --num_accelerators {world_size}
      train.py --stage {stage} --rendezvous {out}/rendezvous
    files: [train.py]
    requires: [deepspeed==0.18.8]
    as_of: 2026-03-15
    env: {DS_ACCELERATOR: cpu}
    ranks: 2
    axes:
      stage: [0, 3]
    metrics:
      loss: {compare: exact, rtol: 1.0e-4}
    parity: {metric: loss, baseline: {stage: 0}, rtol: 1.0e-4}
