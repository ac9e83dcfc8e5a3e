""".tflite and .circle files, which share their tables."""
