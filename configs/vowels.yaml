# Which of nine speakers said a vowel? Sequences of 7 to 29 steps, padded, with their lengths.
seed: 0

data:
  train: data/japanese_vowels.npz
  inputs: x_train
  label: y_train
  lengths: length_train
  validation:
    path: data/japanese_vowels.npz
    inputs: x_test
    label: y_test
    lengths: length_test
  standardize: true

model:
  layers:
    - {type: conv, filters: 32, kernel_size: 5, padding: same, activation: relu, name: frames}
    - type: mean_over_time
    - {type: fully_connected, units: 9, name: head}

optimizer:
  type: adamw
  learning_rate: 1e-2
  schedule: cosine

train:
  loss: cross_entropy
  precision: float16
  epochs: 40
  batch_size: 32
