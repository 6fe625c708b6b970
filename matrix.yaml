# The bundled repros. docs/repros.md says what each one shows.
torch: [latest]

repros:
  repro_sac_cp:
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
