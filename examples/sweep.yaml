program: train.py
method: random
run_cap: 6
metric: {name: val_loss, goal: minimize}
parameters:
  lr: {distribution: log_uniform_values, min: 0.001, max: 1}
  seed: {values: [0, 1]}
