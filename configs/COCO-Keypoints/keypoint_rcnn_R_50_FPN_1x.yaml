_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  KEYPOINT_ON: true
  RPN: {POST_NMS_TOPK_TRAIN: 1500}
  ROI_HEADS: {NUM_CLASSES: 1}
  ROI_BOX_HEAD: {SMOOTH_L1_BETA: 0.5}
DATASETS: {TRAIN: [keypoints_coco_2017_train], TEST: [keypoints_coco_2017_val]}
