apiVersion: v2
name: planserve
description: Serves TensorRT object detectors over HTTP.
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
