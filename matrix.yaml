# The bundled repros. docs/reference/bundled-repros.md says what each one shows.
torch: [latest]

repros:
  repro_sac_cp:
    description: Context parallel under activation checkpointing
    script: repros/repro_sac_cp.py
    axes:
      cp: [1, 2]
      compile: [none, aot_eager]
      ac: [none, full, selective]
      dispatch: [patch, mode]
    exclude:
      - {cp: 1, dispatch: mode}
    good: 2.7.0
    timeout: 180
    known:
      - cell: {dispatch: mode, compile: none, ac: [full, selective]}
        match: CheckpointError|view size is not compatible|Attempted to flatten
        why: the mode is off during the recompute
      - cell: {dispatch: mode, compile: aot_eager, ac: [full, selective]}
        torch: 2.9..
        match: 'AssertionError: loss \S+ differs from the reference'
        why: Dynamo traces the checkpoint's body without the mode
    reports:
      - view size is not compatible with input tensor's size and stride

  repro_tp_compile_tangent:
    description: A pending collective's result passes through a compiled region
    script: repros/repro_tp_compile_tangent.py
    axes:
      tp: [2]  # a mesh of one rank is no control: it has failures of its own up to 2.9.1
      compile: [none, aot_eager]
      wait: [off, on]
      form: [dtensor]  # local and all_to_all change at other releases
    good: 2.5.1
    timeout: 180
    known:
      - cell: {compile: aot_eager, wait: off}
        torch: 2.6..2.13.0
        match: tensor subclass where we guessed its\s+metadata incorrectly
        why: the compiler expects an AsyncCollectiveTensor gradient
      - cell: {compile: aot_eager, wait: off, form: local}
        torch: 2.12..
        match: object has no attribute '_local_tensor'
        why: a plain gradient reaches DTensor's backward
    reports:
      - Expected an? AsyncCollectiveTensor tangent

  repro_ep_ac_side_effect:
    description: Expert parallel keeps state inside a compiled checkpoint
    script: repros/repro_ep_ac_side_effect.py
    ranks: 2
    axes:
      compile: [none, aot_eager]
      ac: [none, full, selective]
      splits: [counted]
      fix: [none]
    include:
      - {compile: aot_eager, ac: full, fix: graph_break}
      - {compile: aot_eager, ac: full, fix: allow}
      - {compile: aot_eager, ac: full, splits: constant}
    good: 2.7.0
    timeout: 180
    known:
      - cell: {compile: aot_eager, ac: [full, selective], fix: none}
        match: &side_effect >-
          Mutating a variable not in the current scope|HOP: (Unsafe|Non-nullified) side effect
        why: Dynamo allows no side effects in a checkpoint, by design
      - cell: {compile: aot_eager, ac: none, splits: counted}
        torch: ..2.8.0
        match: 'TorchRuntimeError: .*all_to_all_single'
        why: the all-to-all cannot be traced with splits that depend on data
    reports:
      - *side_effect

  repro_ac_recompute_shape:
    description: A checkpoint's recompute saves other tensors than its forward did
    script: repros/repro_ac_recompute_shape.py
    axes:
      cause: [recompile]
      compile: [none, aot_eager]
      ac: [none, full, selective]
      fix: [none]
    include:
      - {cause: recompile, compile: aot_eager, ac: full, fix: mark_dynamic}
      - {cause: recompile, compile: aot_eager, ac: full, fix: no_lru}
      - {cause: router, compile: none, ac: none}
      - {cause: router, compile: none, ac: full}
      - {cause: router, compile: none, ac: full, fix: late_update}
    good: 2.7.0
    timeout: 180
    known:
      - cell: {cause: recompile, compile: aot_eager, ac: full, fix: none}
        match: &recomputed Recomputed values for the following tensors have different metadata
        why: the recompute picks another compiled graph
      - cell: {cause: recompile, compile: aot_eager, ac: selective, fix: none}
        torch: 2.10..
        match: *recomputed
        why: the recompute picks another compiled graph
      - cell: {cause: router, ac: full, fix: none}
        match: *recomputed
        why: the model routes its tokens differently the second time
    reports:
      - *recomputed

  repro_zero3_checkpoint:
    description: DeepSpeed ZeRO-3 gathers parameters inside a checkpoint
    script: repros/repro_zero3_checkpoint.py
    requires: [deepspeed==0.18.8]
    as_of: 2026-03-15
    ranks: 2
    axes:
      ac: [none, reentrant, full, deepspeed]
      persist: [off]
    include:
      - {ac: reentrant, persist: on}
    good: 2.10.0
    timeout: 300
    reports:
      - Graph compile failed\. synStatus

  repro_transformer:
    description: A canary that trains a tiny mixture-of-experts transformer
    script: repros/repro_transformer.py
    axes:  # in this order the sample needs only three of Inductor's slow cells
      ac: [none, full, selective]
      compile: [none, aot_eager, inductor]
      ep: [1, 2]
      dp_shard: [1, 2]
      cp: [1, 2]
      tp: [1, 2]
      pp: [1, 2]
    sample: pairwise
    max_ranks: 8
    include:  # each alone, so that a failure of one is seen apart from the rest
      - {dp_shard: 2, tp: 1, cp: 1, ep: 1, pp: 1, compile: none, ac: none}
      - {dp_shard: 1, tp: 2, cp: 1, ep: 1, pp: 1, compile: none, ac: none}
      - {dp_shard: 1, tp: 1, cp: 2, ep: 1, pp: 1, compile: none, ac: none}
      - {dp_shard: 1, tp: 1, cp: 1, ep: 1, pp: 2, compile: none, ac: none}
    good: 2.7.0
    timeout: 900
    known:
      - cell: {dp_shard: [2, 4, 8]}
        torch: 2.7..2.8.0
        match: 'AssertionError: gradient of \S+ differs from the reference'
        why: on gloo FSDP2 sums the gradients and never divides them
      - cell: {pp: 2}
        torch: 2.9.0..2.9.1
        match: 'SIGABRT: .*op\.preamble\.length <= op\.nbytes'
        why: a pipeline's first exchange sends an int64 into a float32, which gloo refuses

  repro_torchtitan:
    description: torchtitan's own trainer, on its Llama debug model
    script: repros/repro_torchtitan.py
    requires: [torchtitan==0.2.2]
    as_of: 2026-03-15
    axes:
      dp_shard: [1]
      tp: [1, 2]
      cp: [1]
      pp: [1]
      compile: [none, aot_eager]
      ac: [selective]
    include:
      - {dp_shard: 2, tp: 1, compile: aot_eager, ac: full}
      - {cp: 2, tp: 1, compile: none}
      - {pp: 2, tp: 1, compile: none}
    metrics:
      loss: {compare: lower, rtol: 0.1}
    good: 2.10.0
    timeout: 600
    known:
      - cell: {tp: 2, compile: aot_eager}
        torch: 2.12..
        match: object has no attribute '_local_tensor'
        why: a plain gradient reaches DTensor's backward
