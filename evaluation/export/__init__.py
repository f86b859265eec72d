"""`headrace export`: a policy as one ONNX file, which takes and gives the environment's values."""
