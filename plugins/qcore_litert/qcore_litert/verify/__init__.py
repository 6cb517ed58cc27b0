"""Running any tool's .tflite file in LiteRT, and finding where it goes wrong."""
