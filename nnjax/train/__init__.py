"""Training: `fit`, `evaluate` and `make_step`, and what they are built from.

`step/` is one pure training step, `loop/` runs many, `scoring/` computes metrics, `memory/` fits
steps into a budget, and `checkpoint/` saves and resumes a run. All read one `FitOptions`.
"""
