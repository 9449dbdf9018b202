"""Export of YOLO runs to ONNX for edge devices: conversion, validation, diagnosis, timing and bundling."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.
