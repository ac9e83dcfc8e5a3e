"""Learning on the board: the C functions that train part of a model, and the bytes they save."""
