_BASE_: keypoint_rcnn_R_50_FPN_3x.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-101.pkl
  RESNETS: {DEPTH: 101}
