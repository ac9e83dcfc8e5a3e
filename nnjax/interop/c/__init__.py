"""Plain C for microcontrollers."""
