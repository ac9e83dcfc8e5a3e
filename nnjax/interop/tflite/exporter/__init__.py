"""From a Model to a file that gives its numbers on a device."""

# None stands for both LiteRT and tflite-micro.
USUAL_TARGETS = {".tflite": None, ".circle": "onert", ".h": "tflm"}
