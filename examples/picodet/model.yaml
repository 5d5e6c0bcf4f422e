file: picodet_s_320.onnx
labels: coco80
input:
  resize: stretch
  scale: 1/255
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
output:
  head: head.py:decode
  nms: true
  iou: 0.5
  min_score: 0.4
