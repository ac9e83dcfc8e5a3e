"""From a Model to a file that gives its numbers on a device."""

USUAL_TARGETS = {".tflite": "litert", ".circle": "onert", ".h": "tflm"}
