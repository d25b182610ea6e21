"""An inference service, with the Open Inference Protocol over HTTP in front of it."""
