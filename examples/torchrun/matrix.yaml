# A torchrun line, as you would type it, with placeholders where the cells differ.
torch: [2.10.0]

repros:
  tensor_parallel:
    # Port 0 takes a free port, so that probes can run side by side.
    command: >-
      torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1
      --nproc-per-node {world_size} train.py {ac}
    files: [train.py]
    axes:
      tp: [1, 2]
      ac: {none: "", full: --checkpoint}
    metrics:
      loss: {regex: 'loss:\s+(\S+)', compare: exact, rtol: 1.0e-4}
    parity: {metric: loss, baseline: {tp: 1, ac: none}, rtol: 1.0e-4}
