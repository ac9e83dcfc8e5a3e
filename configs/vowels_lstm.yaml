# The speakers of vowels.yaml, told apart by an LSTM that skips each sequence's padding.
extends: vowels.yaml

model:
  layers:
    - {type: lstm, units: 48, bidirectional: true, return_sequences: true, name: memory}
    - type: mean_over_time
    - {type: fully_connected, units: 9, name: head}
