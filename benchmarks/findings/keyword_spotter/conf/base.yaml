seed: 17
data:
  utterances: 96
  frames: 24
  mel_bins: 12
  keywords: [stop, go, left, right, up, down]
  noise: 0.4
  holdout: 0.25
model:
  width: 24
  blocks: 2
  kernel: 5
  dropout: 0.05
  codebook_size: 10
  codebook_decay: 0.9
  revive_below: 0.2
  commitment: 0.25
train:
  epochs: 3
  batch_size: 12
  lr: 0.004
  weight_decay: 0.01
  clip: 2.0
  codebook_warmup_epochs: 1
  compile_backend: aot_eager
  out_dir: null
