"""NNTrainer's .ini models, .bin weights and .dat samples."""
